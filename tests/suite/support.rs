//! What the tests share.

use devsession::{Element, Grid, Handle, Kernel, Module, Session, Stream};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::path::PathBuf;
use std::process::{Command, Output};

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

pub const WRAPPERS: &str = include_str!("../../kernels/wrappers.cu");

/// Asserts that a call fails with a variant whose message holds each of the phrases.
macro_rules! assert_error {
    ($call:expr, $variant:ident $(, $phrase:expr)* $(,)?) => {{
        let error = $call.map(drop).expect_err("the call succeeded");
        assert!(matches!(error, devsession::Error::$variant { .. }), "another error: {error}");
        $(assert!(error.to_string().contains(&*$phrase), "{:?} is not in: {error}", $phrase);)*
    }};
}

/// Tests that only a GPU can run. Every build compiles them, so those that use cust go in `cust_tests!`.
///
/// A test can't skip itself once it runs, and only the feature `cuda` promises a GPU. So other builds
/// report these tests as ignored, and run them when given `--include-ignored`.
macro_rules! gpu_tests {
    ($($(#[$attribute:meta])* fn $name:ident() -> Outcome $body:block)*) => {$(
        #[test]
        #[allow(unused_attributes, reason = "a test may have its own reason to be ignored")]
        $(#[$attribute])*
        #[cfg_attr(not(feature = "cuda"), ignore = "needs a GPU")]
        fn $name() -> crate::support::Outcome $body
    )*};
}

/// GPU tests that use cust, and so compile only with the feature `cuda`. Other builds report them as
/// ignored, in a module that `--skip needs_cust` leaves out. A file can have one such block.
macro_rules! cust_tests {
    ($($(#[$attribute:meta])* fn $name:ident() -> Outcome $body:block)*) => {
        #[cfg(feature = "cuda")]
        gpu_tests! { $($(#[$attribute])* fn $name() -> Outcome $body)* }

        #[cfg(not(feature = "cuda"))]
        mod needs_cust {$(
            #[test]
            #[ignore = "needs a GPU and `--features cuda`"]
            fn $name() {
                panic!("this build has no cust");
            }
        )*}
    };
}

/// Calls the driver that a session has loaded, as other code would. The call must succeed.
macro_rules! driver {
    ($name:ident($($value:expr => $type:ty),*)) => {{
        let (name, flags) = (concat!(stringify!($name), "\0"), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let found = unsafe { libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), flags), name.as_ptr().cast()) };
        let call = unsafe { std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn($($type),*) -> i32>>(found) };
        assert_eq!(call.expect(name)($($value),*), 0, "{name}");
    }};
}

/// Runs a property on seeded cases.
pub fn for_all<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value) -> Outcome) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        property(value).map_err(|error| TestCaseError::fail(error.to_string()))
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// Runs `body` in a process of its own, for tests that spoil or depend on the process's state.
/// In the parent, returns what the child printed.
pub fn in_child(environment: &[(&str, &str)], body: impl FnOnce() -> Outcome) -> Option<String> {
    if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
        body().unwrap();
        return None;
    }
    let output = this_test(Command::new(std::env::current_exe().unwrap()))
        .envs(environment.iter().copied())
        .output()
        .unwrap();
    let printed = printed(&output);
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "the child failed:\n{printed}"
    );
    Some(printed)
}

/// Runs `work` on a thread of its own, and fails the test if it hangs.
pub fn within_a_minute<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || _ = sender.send(work()));
    receiver.recv_timeout(std::time::Duration::from_secs(60)).expect("it hung or panicked")
}

/// Whether `check` returns `true` in a forked child, within ten seconds.
pub fn holds_in_a_fork(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(10);
                libc::_exit(i32::from(!check()))
            }
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    status == 0
}

/// Adds the arguments that make the test binary run only the calling test, as a child.
pub fn this_test(mut command: Command) -> Command {
    command.args([
        std::thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    command.env("DEVSESSION_TEST_CHILD", "1");
    command
}

pub fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// Runs a program that must succeed, and returns what it printed.
pub fn run(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?} can't start: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", printed(&output));
    printed(&output)
}

/// A file that was built beside the tests: an example, a shared library or the command.
pub fn built(name: &str) -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let mut places = ["examples", "lib", "bin", ""]
        .into_iter()
        .map(|folder| tests.ancestors().nth(2).unwrap().join(folder).join(name));
    places
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is missing; a plain `cargo test` builds it"))
}

pub fn kernel(session: &Session, source: &str, name: &str) -> devsession::Result<Kernel> {
    session.compile(source)?.kernel(name)
}

/// Runs a kernel that takes an `int*` on one thread, and returns what it stored.
pub fn stored(session: &Session, module: &Module, name: &str) -> devsession::Result<i32> {
    let out = session.zeros::<i32>(1)?;
    unsafe { session.launch(&module.kernel(name)?, Grid::new(1, 1), (&out,)) }?;
    session.get(&out, 0)
}

pub struct Wrappers(Module);

impl Wrappers {
    pub fn new(session: &Session) -> devsession::Result<Self> {
        session.compile(WRAPPERS).map(Self)
    }

    /// Launches `add5` or `mul5`.
    pub fn run(
        &self,
        stream: &Stream,
        name: &str,
        data: impl Into<Handle<i32>>,
    ) -> devsession::Result<()> {
        let data = data.into();
        unsafe {
            stream.launch(
                &self.0.kernel(name)?,
                Grid::covering(data.len().div_ceil(4)),
                (data, data.len()),
            )
        }
    }
}

/// Elements with random bits.
pub fn random<T: Element>(seed: u64, len: usize) -> Vec<T> {
    let mut bytes = vec![0; len * size_of::<T>()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
        .chunks(size_of::<T>())
        .map(|element| unsafe { element.as_ptr().cast::<T>().read_unaligned() })
        .collect()
}

/// The bits of elements that have no padding.
pub fn bits<T: Element>(values: &[T]) -> &[u8] {
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// Row lengths: none, empty ones, even ones, and one huge row among tiny ones.
pub fn row_lengths() -> impl Strategy<Value = Vec<usize>> {
    use prop::collection::vec;
    prop_oneof![
        1 => vec(Just(0), 0..4),
        3 => vec(prop_oneof![Just(0), 0..40usize], 0..300),
        2 => (vec(0..3usize, 1..100), any::<prop::sample::Index>(), 20_000..40_000usize).prop_map(|(mut lengths, at, huge)| {
            *at.get_mut(&mut lengths) = huge;
            lengths
        }),
    ]
}

pub fn random_rows<T: Element>(lengths: &[usize]) -> Vec<Vec<T>> {
    (0..).zip(lengths).map(|(seed, &len)| random(seed, len)).collect()
}

/// Runs `work` on so many threads at once, and fails if any of them does.
pub fn on_threads<E: Send>(count: usize, work: impl Fn() -> Result<(), E> + Sync) -> Result<(), E> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(&work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
