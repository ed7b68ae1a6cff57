//! The line of a program that called us, for callers that have no `#[track_caller]`.
//!
//! A place is the return addresses on the stack. They become a file and a line only when a report needs
//! them. Walking a stack takes microseconds, so a thread remembers where on its stack it found each of its
//! recent places. Reading those words again takes nanoseconds.

use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use cpp_demangle::{DemangleOptions, Symbol};
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_void};
use std::fmt;
use std::sync::OnceLock;

/// Unoptimised Thrust is about 30 calls deep.
const DEPTH: usize = 48;
const REMEMBERED: usize = 64;
const NAMED_SHOWN: usize = 3;
const MAX_NAME: usize = 80;
/// How many addresses stand for a place in a stripped program, where the runtime's look like its own.
const UNNAMED_SHOWN: usize = 6;

/// The starts of the names of files and functions that pass a user's call on.
const PASSING_FILES: &str = "libc.so libstdc++ libgcc_s libcud libcub libcuf libcur libcus libnv libnccl \
                             libdevsession";
const PASSING_FUNCTIONS: &str = "libcudart_static __cuda cuda:: cub:: thrust:: std:: __gnu_cxx:: \
                                 __device_stub __wrapper__device_stub devsession:: <devsession:: \
                                 backtrace:: core:: <core:: __rust _start";
/// An inlined function may have only its last name, so those of these headers are known by their paths.
const PASSING_FOLDERS: [&str; 5] =
    ["/cccl/", "/cub/", "/thrust/", "/include/cuda/", "/include/c++/"];

#[derive(Debug)]
struct Known {
    returns: &'static [usize],
    text: OnceLock<String>,
}

/// It displays as `main.cu:5 in upload from main.cu:12 in main`, or without debug information as `main+0x4a in ./program`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place(&'static Known);

/// A walked stack. Making one takes no lock and no heap memory, so a signal handler may.
#[derive(Clone, Copy)]
pub(crate) struct Stack {
    returns: [usize; DEPTH],
    /// Where each return address would be stored, if the call pushed it.
    slots: [usize; DEPTH],
    len: usize,
}

/// One function on the way to us.
#[derive(Default)]
struct Frame {
    function: String,
    line: Option<String>,
}

unsafe extern "C" {
    fn _Unwind_FindEnclosingFunction(code: *const c_void) -> *const c_void;
}

impl Stack {
    /// From the caller on, or from the instruction that a signal `interrupted`. It ends where it first repeats
    /// itself, so that a recursive program has few places.
    pub fn walk(mut interrupted: Option<usize>) -> Self {
        let mut stack = Self { returns: [0; DEPTH], slots: [0; DEPTH], len: 0 };
        let note = |frame: &backtrace::Frame| {
            let mut code = frame.ip() as usize;
            match interrupted.take_if(|at| *at == code) {
                // An address stands for the instruction before it.
                Some(_) => code += 1,
                None if interrupted.is_some() => return true,
                None if code == 0 || stack.returns[..stack.len].contains(&code) => return false,
                None => {}
            }
            stack.returns[stack.len] = code;
            stack.slots[stack.len] = (frame.sp() as usize).wrapping_sub(size_of::<usize>());
            stack.len += 1;
            stack.len < DEPTH
        };
        // SAFETY: on Linux the unwinder is safe for threads.
        unsafe { backtrace::trace_unsynchronized(note) };
        stack
    }

    pub fn place(&self) -> Place {
        static ALL: PerProcess<Lock<HashMap<&[usize], Place>>> =
            PerProcess::new(|| Lock::new(Rank::Places, HashMap::new()));
        let (returns, mut all) = (&self.returns[..self.len], ALL.get().lock());
        all.get(returns).copied().unwrap_or_else(|| {
            let returns = &*Vec::leak(returns.to_vec());
            let place = Place(Box::leak(Box::new(Known { returns, text: OnceLock::new() })));
            *all.entry(returns).or_insert(place)
        })
    }
}

impl Place {
    #[inline(never)]
    pub fn here() -> Self {
        /// The stack's depth, its words above that depth with their addresses, and its place.
        type Recent = (usize, Box<[(usize, usize)]>, Place);
        thread_local!(static RECENT: RefCell<VecDeque<Recent>> = RefCell::default());
        let marker = 0u8;
        let depth = &raw const marker as usize;
        // Inner words come first. While they match, the next is in a frame of the same function.
        let is_unchanged = |words: &[(usize, usize)]| {
            // SAFETY: each is on this stack, above this function's frame.
            words
                .iter()
                .all(|&(slot, word)| unsafe { (slot as *const usize).read_volatile() } == word)
        };
        let recall = |recent: &RefCell<VecDeque<Recent>>| {
            let same = |(at, words, _): &&Recent| *at == depth && is_unchanged(words);
            recent.borrow().iter().find(same).map(|(.., place)| *place)
        };
        RECENT.try_with(recall).ok().flatten().unwrap_or_else(|| {
            let stack = Stack::walk(None);
            let words = stack.slots.into_iter().zip(stack.returns).take(stack.len);
            let words: Box<[_]> = words.filter(|(slot, _)| *slot > depth).collect();
            let place = stack.place();
            if !words.is_empty() && is_unchanged(&words) {
                _ = RECENT.try_with(|recent| {
                    recent.borrow_mut().truncate(REMEMBERED);
                    recent.borrow_mut().push_front((depth, words, place));
                });
            }
            place
        })
    }

    /// Whether the call came through a library whose file's name has one of these starts.
    #[cfg(feature = "run")]
    pub fn is_in(self, starts: &str) -> bool {
        let mut objects = self.0.returns.iter().filter_map(|&code| object_of(code));
        objects.any(|(path, _)| starts_with_any(file_name(&path), starts))
    }

    /// Describes the first functions that are the user's, and are not called `skipped`. The very first is often a
    /// helper that every call goes through.
    pub fn past(self, skipped: &str) -> String {
        let (mut named, mut unnamed, mut last_path) = (vec![], vec![], String::new());
        for &code in self.0.returns {
            let Some((path, base)) = object_of(code) else { continue };
            if named.len() >= NAMED_SHOWN || unnamed.len() == UNNAMED_SHOWN {
                break;
            }
            if starts_with_any(file_name(&path), PASSING_FILES) {
                continue;
            }
            let frames = frames_at(code);
            if frames.is_empty() && named.is_empty() {
                let is_same = std::mem::replace(&mut last_path, path.clone()) == path;
                unnamed.push(format!(
                    "{}+{:#x}",
                    if is_same { "" } else { &path },
                    code - 1 - base
                ));
            }
            // SAFETY: it only looks the address up.
            let offset = (code - 1)
                .wrapping_sub(unsafe { _Unwind_FindEnclosingFunction(code as _) } as usize);
            let users =
                frames.into_iter().filter(|frame| !frame.passes_on() && frame.function != skipped);
            named.extend(users.map(|Frame { function, line }| {
                match (shortened(&function), line) {
                    (function, Some(line)) => format!("{line} in {function}"),
                    (function, None) => format!("{function}+{offset:#x} in {path}"),
                }
            }));
        }
        named.truncate(NAMED_SHOWN);
        let all = [unnamed, named].concat();
        if all.is_empty() { "an unknown place".into() } else { all.join(" from ") }
    }
}

/// A name without its template's arguments, if those would fill a line.
pub(crate) fn shortened(name: &str) -> String {
    let start = name.split_once('<').filter(|_| name.len() > MAX_NAME);
    start.map_or(name.into(), |(start, _)| format!("{start}<…>"))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

impl Frame {
    /// Calls such as `cudaMalloc` and `ds_alloc` are known by the letters after their prefix.
    fn passes_on(&self) -> bool {
        let after = |prefix| self.function.strip_prefix(prefix);
        let is_theirs = |line: &String| line.contains("/cuda_runtime") || line.contains(".rs:");
        let is_call = after("ds_").is_some()
            || after("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase));
        starts_with_any(&self.function, PASSING_FUNCTIONS)
            || self
                .line
                .iter()
                .any(|line| PASSING_FOLDERS.iter().any(|folder| line.contains(folder)))
            || is_call && self.line.as_ref().is_none_or(is_theirs)
    }
}

fn starts_with_any(name: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| name.starts_with(start))
}

/// The path of the program or library that has this code, and the address that its own count from.
fn object_of(code: usize) -> Option<(String, usize)> {
    /// An ELF header's type, in a program that is loaded at the addresses that it states.
    const FIXED: u16 = 2;
    // SAFETY: the output is plain data. On success it has a C string, and the address of the header.
    unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(code as _, &mut object) != 0).then(|| {
            let is_fixed = object.dli_fbase.byte_add(16).cast::<u16>().read() == FIXED;
            let path = CStr::from_ptr(object.dli_fname).to_string_lossy().into_owned();
            (path, if is_fixed { 0 } else { object.dli_fbase as usize })
        })
    }
}

/// The functions at a return address, the innermost inlined one first.
fn frames_at(code: usize) -> Vec<Frame> {
    let mut frames = vec![];
    backtrace::resolve(code as _, |symbol| {
        let Some(name) = symbol.name() else { return };
        let (written, options) = (format!("{name:#}"), DemangleOptions::new());
        let demangled =
            Symbol::new(&written).ok().filter(|_| written.starts_with("_Z")).and_then(|symbol| {
                symbol.demangle_with_options(&options.no_params().no_return_type()).ok()
            });
        let line = symbol.filename().zip(symbol.lineno());
        frames.push(Frame {
            function: demangled.unwrap_or(written).replace("(anonymous namespace)::", ""),
            line: line.map(|(file, line)| format!("{}:{line}", file.display())),
        });
    });
    frames
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.text.get_or_init(|| self.past("")))
    }
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Place {}

impl std::hash::Hash for Place {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}
