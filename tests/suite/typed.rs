//! Launches the kernels that `tests/typed/build.rs` generated methods for.

use crate::support::*;
use devsession::{Buffer, Check, DevicePtr, Element, Grid, Handle, HeapPtr, RowLayout, Session};
use half::{bf16, f16};
use typed_kernels::headers::Headers;
use typed_kernels::parameters::Parameters;
use typed_kernels::wrappers::Wrappers;
use typed_kernels::{layouts, names, templates};

fn one() -> Grid {
    Grid::new(1, 1)
}

/// What `launch` leaves in a buffer of one element that starts as `first`.
fn result<T: Element>(
    session: &Session,
    first: T,
    launch: impl FnOnce(&mut Buffer<T>) -> devsession::Result<()>,
) -> devsession::Result<T> {
    let mut out = session.upload(&[first])?;
    launch(&mut out)?;
    session.get(&out, 0)
}

fn two_wrappers(session: &Session) -> Outcome {
    let (kernels, input) = (Wrappers::load(session)?, random::<i32>(1, 1003));
    let (mut data, len) = (session.upload(&input)?, input.len());
    unsafe { kernels.add5(session, Grid::covering(len), &mut data, len) }?;
    unsafe { kernels.clone().mul5(&session.stream()?, Grid::covering(len), data.handle(), len) }?;
    let expected = input.iter().map(|value| value.wrapping_add(5).wrapping_mul(5));
    assert_eq!(session.download(&data)?, expected.collect::<Vec<_>>());
    Ok(())
}

#[test]
fn the_two_wrappers_run_in_order_on_the_default_backend_and_on_the_cpu() -> Outcome {
    two_wrappers(&Session::new()?)?;
    two_wrappers(&Session::cpu()?)
}

#[test]
fn typed_launches_are_recorded_checked_and_traced() -> Outcome {
    let folder = tempfile::tempdir()?;
    let trace = folder.path().join("trace.json");
    let session = Session::builder().trace(&trace).open()?;
    let (kernels, mut data) = (Wrappers::load(&session)?, session.zeros(3)?);
    let (recording, ()) =
        session.recording(|recorded| unsafe { kernels.add5(recorded, one(), &mut data, 3) })?;
    assert_eq!(session.download(&data)?, [0; 3]);
    unsafe { session.replay(&recording).and_then(|()| session.replay(&recording)) }?;
    unsafe { kernels.mul5(&session, one(), &mut data, 3) }?;
    assert_eq!(session.download(&data)?, [50; 3]);
    let other = Session::new()?;
    assert!(unsafe { kernels.mul5(&other, one(), &mut data, 3) }.is_err());
    session.close()?;
    assert!(std::fs::read_to_string(trace)?.contains("mul5"));

    let session = Session::builder().check(Check::Guards).open()?;
    let (kernels, mut data) = (Parameters::load(&session)?, session.zeros(3)?);
    let error = unsafe { kernels.overrun(&session, one(), &mut data, 3) }.unwrap_err().to_string();
    assert!(error.contains("overrun"), "{error}");
    assert!(session.device().is_gpu() || error.contains("kernels/parameters.cu:37"), "{error}");
    Ok(())
}

#[test]
fn each_kind_of_parameter_takes_its_memory() -> Outcome {
    let session = Session::new()?;
    let (kernels, four) = (Parameters::load(&session)?, Grid::new(1, 4));
    let (mut out, input) = (session.zeros(4)?, session.upload(&[1.0; 4])?);
    unsafe { kernels.weigh(&session, four, &mut out, &input, None::<Handle<f32>>, input.len()) }?;
    assert_eq!(session.download(&out)?, [1.0, 2.0, 3.0, 4.0]);
    session.write(kernels.weights()?, &[5.0; 4])?;
    let (mut pinned, address) = (session.pinned(4)?, session.device_ptr(&out)?);
    unsafe { kernels.weigh(&session, four, &mut pinned, address, Some(&input), 4) }?;
    assert_eq!(pinned.as_slice()?, [6.0, 11.0, 16.0, 21.0]);
    unsafe { kernels.weigh(&session, four, out.slice(2..)?, &pinned, DevicePtr::NULL, 2) }?;
    assert_eq!(session.download(&out)?, [1.0, 2.0, 30.0, 55.0]);
    assert_eq!(session.get(kernels.counts_launches()?, 0)?, 3usize);
    let too_long = unsafe { kernels.weigh(&session, four, &mut out, &input, &input, 1usize << 31) };
    assert_error!(too_long, ArgumentType, "2147483648");

    let (text, flags, ints) =
        (session.upload(b"ab")?, session.upload(&[1])?, session.upload(&[200])?);
    let (pairs, halves) = (session.upload(&[[0.0, 0.5]])?, session.upload(&[f16::from_f32(0.25)])?);
    let brain = bf16::from_f32(1024.0);
    let sum = result(&session, 0.0, |out| unsafe {
        kernels.mixed(
            &session,
            one(),
            out,
            &text,
            &flags,
            &ints,
            &pairs,
            &halves,
            brain,
            true,
            7,
            [0, 3000],
        )
    })?;
    assert_eq!(sum, 98.0 + 1.0 + 200.0 + 0.5 + 0.25 + 1024.0 + 1.0 + 7.0 + 3000.0);
    let sum = result(&session, 0, |out| unsafe {
        kernels.many(&session, one(), out, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2)
    })?;
    assert_eq!(sum, 216);
    Ok(())
}

#[test]
fn rows_arenas_and_the_heap_go_to_typed_kernels() -> Outcome {
    let session = Session::new()?;
    let (kernels, two) = (Parameters::load(&session)?, Grid::new(1, 2));
    let mut rows = session.upload_rows(&[vec![1, 2], vec![3]])?;
    unsafe { kernels.bump_rows(&session, two, &mut rows) }?;
    assert_eq!(session.download_rows(&rows)?.to_vecs(), [vec![2, 2], vec![4]]);

    let arena = session.arena(2, 2)?;
    unsafe { kernels.take_rows(&session, two, &arena) }?;
    assert_eq!(session.download_rows(&session.arena_rows(&arena)?)?.to_vecs(), [[0], [10]]);

    let mut table = session.zeros::<HeapPtr<i32>>(2)?;
    unsafe { kernels.allocate_rows(&session, two, &mut table) }?;
    let layout = RowLayout::new(|row| row).constant_length(1);
    assert_eq!(unsafe { session.collect(&table, layout) }?.to_vecs(), [[0], [1]]);

    let (kernels, mut table) = (layouts::Layouts::load(&session)?, session.zeros(1)?);
    unsafe { kernels.make_row(&session, one(), &mut table) }?;
    let layout = RowLayout::new(|row: &layouts::Row| &row.values).length_field(|row| &row.len);
    assert_eq!(unsafe { session.collect(&table, layout.in_heap()) }?.to_vecs(), [[3, 4]]);
    Ok(())
}

#[test]
fn structs_and_enums_have_the_compilers_layout() -> Outcome {
    use layouts::*;
    let session = Session::new()?;
    let (kernels, neighbours) = (Layouts::load(&session)?, session.upload(&[0, 20])?);
    let before = Particle {
        tag: -2,
        mass: 1.5,
        at: [geometry_Point { x: 1.0, y: 2.0 }; 2],
        motion: Motion::Forward,
        velocity: [0.0, 0.0, 0.0, 4.0],
        steps: 100usize,
        charge: f16::from_f32(0.5),
        grid: [[0; 3], [0, 0, 3]],
        neighbours: session.device_ptr(&neighbours)?,
        ..Particle::ZERO
    };
    let after = result(&session, Particle::ZERO, |out| unsafe {
        let (wide, large) = (Wide::Top, Large::Highest);
        kernels.step(
            &session,
            one(),
            out,
            before,
            Empty::ZERO,
            Flags::Cold,
            wide,
            Colour::Green,
            Mask::Low,
            large,
        )
    })?;
    assert_eq!((after.tag, after.mass, after.at[1].y), (-1, 3.0, 6.5));
    assert_eq!((after.motion, after.alive, after.steps), (Motion::Backward, 1, 123));
    assert_eq!((align_of::<Particle>(), align_of::<Line>(), size_of::<Empty>()), (16, 64, 1));
    assert_eq!((Flags::None.value, Flags::Also, Motion::Backward.value), (0i32, Flags::Hot, -3i8));
    assert_eq!((Mask::Low.value, Large::Highest.value), (1u32, 1u32 << 31));

    let derived =
        Derived { id: 1, hidden: 0.5, range: Derived_unnamed_type_1 { low: 0, high: 20 } };
    let lines = session.upload(&[Line::ZERO, Line { first: 300 }])?;
    let packed = session.upload(&[Packed::ZERO, Packed { count: 4000, ..Packed::ZERO }])?;
    let holder = Holder { both: Both { count: 50_000, ..Both::ZERO }, ..Holder::ZERO };
    let sum = result(&session, 0.0, |out| unsafe {
        kernels.add_up(
            &session,
            one(),
            out,
            derived,
            &lines,
            &packed,
            holder,
            dim3 { x: 0, y: 0, z: 600_000 },
        )
    })?;
    assert_eq!(sum, 654_321.5);

    let image = session.upload(&[0, 0, 0, 8])?;
    let ptr = DevicePtr::from_address(session.device_ptr(&image)?.address());
    let image = cudaPitchedPtr { ptr, pitch: 2, ..cudaPitchedPtr::ZERO };
    let (extent, at) = (cudaExtent { width: 0, height: 0, depth: 1 }, cudaPos { x: 0, y: 1, z: 0 });
    let referring = session.upload(&[Referring { second: 10, ..Referring::ZERO }])?;
    assert_eq!(
        result(&session, 0, |out| unsafe {
            kernels.read_pitched(&session, one(), out, image, extent, at, &referring)
        })?,
        18
    );
    Ok(())
}

#[test]
fn structs_that_point_to_each_other_are_followed() -> Outcome {
    use layouts::{Layouts, Node, Tree};
    let session = Session::new()?;
    let (kernels, tree, nodes) = (Layouts::load(&session)?, session.zeros(1)?, session.zeros(2)?);
    let (owner, first) = (session.device_ptr(&tree)?, session.device_ptr(&nodes)?);
    let last = Node { value: 2, owner, ..Node::ZERO };
    session.write(&nodes, &[Node { value: 1, next: first.wrapping_add(1), ..last }, last])?;
    session.write(&tree, &[Tree { first, bias: 10 }])?;
    let other = session.stream()?;
    assert_eq!(result(&session, 0, |sum| unsafe { kernels.walk(&other, one(), &tree, sum) })?, 23);
    Ok(())
}

#[test]
fn unions_and_bit_fields_keep_their_bytes() -> Outcome {
    use layouts::{Layouts, Number, Tagged};
    let session = Session::new()?;
    let (kernels, elsewhere) = (Layouts::load(&session)?, session.upload(&[100])?);
    let (mut before, mut other) = (Tagged { raw_1: [5 << 1, 0, 0], ..Tagged::ZERO }, Number::ZERO);
    before.set_first(0.25);
    before.number.set_whole(7);
    other.set_elsewhere(session.device_ptr(&elsewhere)?);
    let after =
        result(&session, before, |out| unsafe { kernels.untag(&session, one(), out, other) })?;
    assert_eq!((after.both(), after.number.real()), ([0.25, 105.25], 7.5));
    Ok(())
}

#[test]
fn generic_code_chooses_the_instance_for_its_type() -> Outcome {
    use templates::*;
    fn scaled<T: ScaleInstance>(session: &Session, kernels: &Templates, value: T, by: T) -> T {
        result(session, value, |out| unsafe { kernels.scale(session, one(), out, by, 1) }).unwrap()
    }
    fn swapped<T: SwapPairsInstance>(
        session: &Session,
        kernels: &Templates,
        first: T,
        second: T,
    ) -> [T; 2] {
        let launch = |out: &mut _| unsafe {
            kernels.swap_pairs(session, one(), out, Pair { first, second })
        };
        let pair = result(session, Link::<T>::ZERO, launch).unwrap().pairs[1];
        [pair.first, pair.second]
    }
    let session = &Session::new()?;
    let kernels = &Templates::load(session)?;
    assert_eq!(scaled(session, kernels, 1.5f32, 3.0), 4.5);
    assert_eq!(scaled(session, kernels, -2i64, 1 << 40), -2 << 40);
    assert_eq!((scaled(session, kernels, 2usize, 4), scaled(session, kernels, 2u64, 5)), (8, 10));
    assert_eq!(scaled(session, kernels, 2u8, 3), 6, "the instance for `bool` would give 1");
    assert_eq!(scaled(session, kernels, 1u32, 4), 16, "the specialisation shifts");
    assert_eq!(scaled(session, kernels, 0.1f64, 3.0), 0.1 * 3.0, "host code names this one");
    assert_eq!(swapped(session, kernels, 1.0f32, 2.0), [2.0, 1.0]);
    assert_eq!(swapped(session, kernels, 1u8, 2), [2, 1]);

    let (mut value, real) = (session.upload(&[0])?, session.upload(&[2.5f32])?);
    unsafe {
        kernels.convert::<_, _, true>(session, one(), &mut value, &real)?;
        kernels.add::<-1>(session, one(), &mut value)?;
        kernels.apply::<Twice>(session, one(), &mut value)?;
        kernels.apply_ops_Negate(session, one(), &mut value)?;
        kernels.add_7(session, one(), &mut value)?;
        kernels.widen(session, one(), &mut value, 100i16)?;
    }
    assert_eq!(session.get(&value, 0)?, 113);
    assert_eq!(
        result(session, 0, |out| unsafe { kernels.count_i32_f32(session, one(), out, 0, 0.0) })?,
        2
    );
    let vector = Vector_f32_3 { at: [0.0, 0.0, 1.0] };
    let spaced = Spaced_f32x4 { value: [0.0, 0.0, 2.0, 0.0], ..Spaced_f32x4::ZERO };
    assert_eq!(
        result(session, 0.0, |out| unsafe {
            kernels.concrete(session, one(), out, vector, spaced)
        })?,
        3.0
    );
    Ok(())
}

#[test]
fn keywords_and_clashes_get_the_names_that_the_manual_gives() -> Outcome {
    let session = &Session::new()?;
    let kernels = names::NamesKernels::load(session)?;
    let (grid, stream, named) =
        (names::Grid { u8: 1 }, names::u8_ { Some: 2 }, names::Names { ds: 3 });
    let loaded = result(session, names::Result::ZERO, |out| unsafe {
        kernels.load_(session, one(), out, grid, stream, named, names::value::match_, 0, 2)
    })?;
    assert_eq!(loaded, names::Result { self_: 1, type_2: 2, type_: 3, Self_: 4 });
    let out = session.zeros::<i32>(7)?;
    unsafe {
        kernels.a_b_2(session, one(), out.slice(0..)?)?;
        kernels.a_b(session, one(), out.slice(1..)?)?;
        kernels.set(session, one(), out.slice(2..)?)?;
        kernels.set_2(session, one(), out.slice(3..)?.cast()?)?;
        kernels.loop_(session, one(), out.slice(4..)?)?;
        kernels.unnamed(session, one(), out.slice(5..)?, names::Local { value: 6 })?;
        kernels.module_(session, one(), out.slice(6..)?)?;
        kernels.clone_(session, one())?;
    }
    assert_eq!(session.download(&out)?, [1, 2, 3, 4f32.to_bits() as i32, 5, 6, 7]);
    assert_eq!(kernels.module().kernel("a::b")?.name(), "a::b");
    Ok(())
}

/// The test runs in another folder than the build did, where the bundle's relative names lead nowhere.
#[test]
fn every_header_is_embedded_for_both_backends() -> Outcome {
    for session in [Session::new()?, Session::cpu()?] {
        let (kernels, mut values, mut text) =
            (Headers::load(&session)?, session.zeros(8)?, session.zeros::<u8>(10)?);
        unsafe { kernels.gather(&session, one(), &mut values, &mut text) }?;
        let backend = if session.device().is_gpu() { -10 } else { 10 };
        assert_eq!(session.download(&values)?, [5, 6, 7, 8, 9, backend, 11, 12]);
        assert_eq!(session.download(&text)?, b"\"}; \\ {0}\0");
        assert!(
            result(&session, 0, |out| unsafe { kernels.architecture(&session, one(), out) })?
                >= 800
        );
    }
    Ok(())
}

/// What a build would have embedded, for a source whose kernel gives the architecture that it was compiled for.
fn load_with(code: &'static [devsession::__private::Code]) -> devsession::Result<i32> {
    use devsession::__private::{Bundled, Embedded};
    let files = &[Bundled {
        name: "a.cu",
        text: "__global__ void k(int* out) { *out = __CUDA_ARCH__; }",
        includes: &[],
        is_linked: false,
    }];
    let (session, options) = (Session::new()?, devsession::CompileOptions::new);
    stored(&session, Embedded { files, options, code, kernels: &[] }.load(&session)?.module(), "k")
}

const fn code(
    architecture: &'static str,
    parts: &'static [&'static [u8]],
) -> devsession::__private::Code {
    devsession::__private::Code {
        architecture,
        parts,
        listing: r#"{"probed":[],"records":[],"instances":[]}"#,
    }
}

const FROM_A_LATER_TOOLKIT: &[&[u8]] =
    &[b".version 99.0\n.target sm_75\n.address_size 64\n", b"", b""];
static UNUSABLE: [(&[devsession::__private::Code], &str); 3] = [
    (&[code("sm_75", &[])], "built without NVRTC"),
    (&[code("sm_990", FROM_A_LATER_TOOLKIT)], "no code that an sm_"),
    (&[code("compute_75", FROM_A_LATER_TOOLKIT)], "refused the code for compute_75"),
];

gpu_tests! {
    fn code_that_the_gpu_cannot_use_gives_way_to_the_source() -> Outcome {
        let own = load_with(&[])?;
        for (code, _) in UNUSABLE {
            assert_eq!(load_with(code)?, own);
        }
        Ok(())
    }

    fn embedded_code_needs_only_the_driver() -> Outcome {
        in_child(&[("DEVSESSION_NVRTC", "/nowhere"), ("DEVSESSION_CACHE", "off")], || {
            let session = Session::new()?;
            two_wrappers(&session)?;
            let kernels = Headers::load(&session)?;
            assert_eq!(result(&session, 0, |out| unsafe { kernels.architecture(&session, one(), out) })?, 800);
            for (code, reason) in UNUSABLE {
                assert_error!(load_with(code), NoNvrtc, reason);
            }
            Ok(())
        });
        Ok(())
    }
}
