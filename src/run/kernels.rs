//! The program's launches, and what `--check` says of them.

use super::arguments::Given;
use super::books::Buffer;
use super::call::Call;
use super::guards::{Guards, Overrun};
use super::ipc;
use super::journal::Kind;
use super::launches::{Doubt, Launch, Problem};
use super::layer::{Context, Layer};
use super::real::{self, Code, LEGACY_STREAM, OK, within};
use super::reports::{self, count, report_launch, say};
use super::settings::SETTINGS;
use crate::backend::cuda::api;
use crate::host::place::Place;
use crate::session::check::GUARD_BYTES;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long the end of a context or of the process waits for launches, so that their mistakes are named.
const GRACE: Duration = Duration::from_secs(2);
const FAILED_ASSERT: Code = 710;

/// `None` without `--check`. The context is current.
#[inline]
pub(super) fn guards_of(context: &Context) -> Option<&Guards> {
    let make = || {
        if !ipc::can_export_parts() {
            say(|| {
                vec!["overruns are not checked, since this driver's IPC handles can't leave out a guard".into()]
            });
        }
        let driver =
            context.transfer().map(|(driver, _)| driver).ok_or("the driver is too old".to_owned());
        let made = driver.and_then(|driver| within(context.raw, || Guards::new(driver)));
        made.map_err(|why| say(move || vec![format!("kernels are not checked: {why}")])).ok()
    };
    SETTINGS.checks.then(|| context.guards.get_or_init(make).as_ref()).flatten()
}

/// Launches a kernel, or without one a graph.
#[inline]
pub(super) unsafe fn launch(call: &Call<'_>, given: Option<Given>, stream: usize) -> Code {
    if SETTINGS.is_plain() {
        return call.pass_work();
    }
    call.counted.set((Kind::Launch, 0));
    // Loading our kernel may wait for the device, so that comes first.
    let context = call.layer.context();
    let guards = context.as_deref().and_then(guards_of);
    let code = call.pass_work();
    if code != OK || guards.is_none() && SETTINGS.trace.is_none() {
        return code;
    }
    let signature = given.map(|given| given.signature());
    let kernel = signature.as_ref().map(|signature| signature.name.clone());
    kernel.iter().for_each(|name| _ = call.kernel.set(name.to_string()));
    let (Some(context), Some(guards)) = (&context, guards) else { return code };

    let (stream, mut id, place) = (call.stream(stream), 0u64, Place::here());
    let running_in = real::context_of_running(stream);
    let inspected = given.zip(signature).map(|(given, signature)| {
        // SAFETY: the driver has accepted the launch.
        unsafe { given.inspect(call.layer, running_in.unwrap_or(context.raw), &signature) }
    });
    let (buffers, doubts) = inspected.unwrap_or_default();
    let mut launch = Launch { kernel, place, stream: 0, buffers, doubts };
    // NVIDIA's libraries give their kernels pointers that those do not follow.
    let sure = launch.doubts.iter().filter(|doubt| {
        !doubt.is_guess && !place.is_in("libcub libcuf libcur libcus libcudnn libnccl")
    });
    sure.for_each(|doubt| report_doubt(&launch, *doubt));
    // A graph must not gain a node, so its launch is looked after instead.
    // SAFETY: the stream is live, and the output is a local.
    if running_in == Some(context.raw) && unsafe { driver!(cuStreamGetId(stream, &mut id)) } == OK {
        launch.stream = id;
        let number = context.launches.lock().add(launch, |number| guards.has_ended(number));
        guards.look_after(number, stream);
    }
    code
}

impl Doubt {
    fn what(&self) -> &'static str {
        match self.problem {
            Problem::Host => "a host pointer",
            Problem::Freed(_) => "a freed buffer",
            Problem::Elsewhere(_) => "a buffer of another GPU",
        }
    }

    fn details(&self) -> [String; 2] {
        let (buffer, remedy) = match self.problem {
            Problem::Host => (
                None,
                "Give it a copy in memory from `cudaMalloc`, or pinned memory from `cudaMallocHost`.",
            ),
            Problem::Freed(buffer) => (Some(buffer), "Free the buffer after its last use."),
            Problem::Elsewhere(buffer) => (
                Some(buffer),
                "Give each GPU a buffer of its own, allocated after `cudaSetDevice`, or call `cudaDeviceEnablePeerAccess`.",
            ),
        };
        [reports::locate(self.address, buffer), remedy.into()]
    }
}

fn report_about(
    launch: &Launch,
    what: &str,
    details: impl FnOnce() -> Vec<String> + Send + 'static,
) {
    let kernel = launch.kernel.as_deref().unwrap_or_default();
    report_launch(&format!("{} {what}", launch.name()), kernel, launch.place, details);
}

fn report_doubt(launch: &Launch, doubt: Doubt) {
    let what = format!("is given {} in argument {}", doubt.what(), doubt.argument + 1);
    report_about(launch, &what, move || doubt.details().into());
}

/// Reports what the guards have found so far.
pub(super) fn report_overruns(layer: &Layer) {
    for context in layer.all_contexts() {
        let overruns = context.guards().map(Guards::take_overruns).unwrap_or_default();
        for Overrun { buffer, launch, is_before, reach } in overruns {
            let Some(launch) = context.launches.lock().writer(launch, &buffer) else { continue };
            let side = if is_before { "before the start" } else { "past the end" };
            let more = if reach == GUARD_BYTES { " or more" } else { "" };
            report_about(&launch, &format!("writes {side} of a buffer"), move || {
                vec![
                    format!("It wrote up to {}{more} {side} of {}.", count(reach, "byte"), reports::describe(&buffer)),
                    "Compare each index with the length before using it, as in `if (i < n)`, and allocate `n * sizeof(T)` bytes.".into(),
                ]
            });
        }
    }
}

/// For a buffer that is being freed.
pub(super) fn stop_guarding(layer: &Layer, buffer: &Buffer) {
    report_overruns(layer);
    if let Some(guards) = layer.known_context(buffer.context).as_deref().and_then(Context::guards) {
        guards.remove(buffer);
    }
}

/// Says which kernel has faulted, if the code of a call says that one has.
#[cold]
pub(super) fn report_fault(layer: &Layer, code: Code) {
    if !api::is_fault(code) || layer.has_faulted.swap(true, Relaxed) {
        return;
    }
    let reason = format!(
        "The driver says: {} (CUDA error {code}). Every later call fails with that.",
        api::reason(code)
    );
    let mut running = layer.all_contexts().into_iter().flat_map(|context| {
        let guards = context.guards();
        context
            .launches
            .lock()
            .running(|number| guards.is_none_or(|guards| guards.has_ended(number)))
    });
    let Some(first) = running.next() else {
        let remedy =
            (!SETTINGS.checks).then(|| "`devsession run --check` names the kernel.".into());
        return say(|| ["a kernel has faulted".into(), reason].into_iter().chain(remedy).collect());
    };
    let (doubts, others) = (first.doubts.clone(), running.collect::<Vec<_>>());
    let what =
        if others.is_empty() { "has faulted" } else { "or one on another stream has faulted" };
    report_about(&first, what, move || {
        let others = others.iter().map(|other| {
            let place = other.place.past(other.kernel.as_deref().unwrap_or_default());
            format!("Also unfinished: {}, at {place}.", other.name())
        });
        let doubts = doubts.iter().take(3).map(|doubt| {
            format!(
                "Argument {} holds {}. {}",
                doubt.argument + 1,
                doubt.what(),
                doubt.details().join(" ")
            )
        });
        let remedy = "Check its indices, and that each pointer that it reads from a table is the device's. compute-sanitizer finds the line.";
        let remedy = (code != FAILED_ASSERT).then(|| remedy.into());
        [reason].into_iter().chain(others).chain(doubts).chain(remedy).collect()
    });
}

/// Waits a while for a live context's launches, before it or the process ends.
pub(super) fn settle(layer: &Layer, context: &Context) {
    let (Some(guards), start) = (context.guards(), Instant::now()) else { return };
    while !layer.has_faulted.load(Relaxed) && !layer.is_capturing() && start.elapsed() < GRACE {
        let is_over = context.launches.lock().running(|number| guards.has_ended(number)).is_empty();
        // The last launch's guards are looked at just after it is marked as ended.
        std::thread::sleep(Duration::from_millis(1));
        // SAFETY: it has no precondition.
        report_fault(
            layer,
            within(context.raw, || unsafe { driver!(cuStreamQuery(LEGACY_STREAM)) }),
        );
        if is_over {
            break;
        }
    }
    report_overruns(layer);
}
