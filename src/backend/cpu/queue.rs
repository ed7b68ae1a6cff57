//! A stream: tasks that run one at a time, in order.
//!
//! Each stream has a thread, and whoever waits for a task helps to run the tasks before it. A lazy
//! stream has no thread, so its work runs as late as the ordering allows, which is how tests expose
//! a missing wait.

use crate::host::threads::{self, Thread};
use crate::types::lock::{Lock, Rank, Signal};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

/// The device's first fault. Once it is set, tasks are dropped instead of run.
pub(super) type Fault = Arc<OnceLock<Error>>;

type Task = Box<dyn FnOnce() -> Result<()> + Send>;

/// A caller that gets this far ahead of the stream waits, as it does on a GPU.
const MAX_TASKS: u64 = 4096;

#[derive(Default)]
struct Tasks {
    waiting: VecDeque<Task>,
    pushed: u64,
    finished: u64,
    running: bool,
    closing: bool,
}

struct TaskQueue {
    tasks: Lock<Tasks>,
    changed: Signal,
    fault: Fault,
}

impl TaskQueue {
    fn run_until(&self, reached: impl Fn(&Tasks) -> bool) {
        let mut tasks = self.tasks.lock();
        while !reached(&tasks) {
            let next = if tasks.running { None } else { tasks.waiting.pop_front() };
            let Some(task) = next else {
                self.changed.wait(&mut tasks);
                continue;
            };
            tasks.running = true;
            tasks.unlocked(|| {
                if self.fault.get().is_none() {
                    _ = task().map_err(|fault| self.fault.set(fault));
                }
            });
            tasks.running = false;
            tasks.finished += 1;
            self.changed.notify_all();
        }
    }
}

/// A point in a stream.
#[derive(Clone)]
pub(super) struct Position(Arc<TaskQueue>, u64);

impl Position {
    pub fn is_reached(&self) -> bool {
        self.0.tasks.lock().finished >= self.1
    }

    pub fn reach(&self) {
        self.0.run_until(|tasks| tasks.finished >= self.1);
    }
}

pub(super) struct Worker {
    queue: Arc<TaskQueue>,
    thread: Option<Thread<()>>,
}

impl Worker {
    pub fn new(fault: Fault, lazy: bool) -> Result<Self> {
        let tasks = Lock::new(Rank::CpuTasks, Tasks::default());
        let queue = Arc::new(TaskQueue { tasks, changed: Signal::default(), fault });
        let served = queue.clone();
        let serve = move || served.run_until(|tasks| tasks.closing);
        let thread = (!lazy).then(|| threads::spawn(c"devsession-cpu", serve));
        Ok(Self {
            queue,
            thread: thread.transpose().map_err(|error| Error::system("pthread_create", &error))?,
        })
    }

    pub fn push(&self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.queue.run_until(|tasks| tasks.pushed - tasks.finished < MAX_TASKS);
        let mut tasks = self.queue.tasks.lock();
        tasks.waiting.push_back(Box::new(task));
        tasks.pushed += 1;
        drop(tasks);
        self.queue.changed.notify_all();
    }

    /// The point after everything pushed so far.
    pub fn position(&self) -> Position {
        Position(self.queue.clone(), self.queue.tasks.lock().pushed)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.position().reach();
        self.queue.tasks.lock().closing = true;
        self.queue.changed.notify_all();
        _ = self.thread.take().map(Thread::join);
    }
}
