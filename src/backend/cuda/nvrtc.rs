//! Loads an NVRTC that suits the driver and the device, and wraps one compilation.

use super::toolkit::{self, ROOT_VARIABLES};
use crate::source::target::runs_on;
use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

type Handle = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

pub(super) struct Nvrtc {
    create: unsafe extern "C" fn(
        *mut Handle,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    add_name: unsafe extern "C" fn(Handle, *const c_char) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    lowered_name: unsafe extern "C" fn(Handle, *const c_char, *mut *const c_char) -> c_int,
    log: (GetSize, GetBytes),
    ptx: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    /// The compute capabilities that it knows, such as 90.
    architectures: Vec<c_int>,
    pub version: (u32, u32),
    pub path: PathBuf,
    pub include_dirs: Vec<PathBuf>,
    _library: Library,
    /// NVRTC opens this by its bare name, which finds the one beside it only if that is loaded already.
    _builtins: Option<Library>,
}

pub(super) struct Built {
    pub ptx: Vec<u8>,
    /// Empty for a virtual architecture.
    pub cubin: Vec<u8>,
    /// The symbol of each name expression.
    pub symbols: Vec<String>,
}

/// The file that a loaded function is from.
fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills in the zeroed struct, whose file name is then a C string.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut info) != 0)
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
    };
    Path::new(&name?).canonicalize().ok()
}

fn c_strings<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Result<Vec<CString>> {
    let strings = texts
        .into_iter()
        .map(|text| CString::new(text.as_ref()))
        .collect::<std::result::Result<_, _>>();
    strings.map_err(|_| Error::invalid("source", "it holds a NUL byte, so it is not text"))
}

impl Nvrtc {
    /// `driver` is the major version of CUDA that the driver has.
    pub fn choose(capability: u32, driver: u32) -> Result<&'static Self> {
        // Each is loaded only if those before it would not do, and then stays.
        static CANDIDATES: OnceLock<Vec<(PathBuf, OnceLock<Option<Nvrtc>>)>> = OnceLock::new();
        let candidates = CANDIDATES.get_or_init(|| {
            let named = std::env::var_os("DEVSESSION_NVRTC").filter(|path| !path.is_empty());
            let paths = named.map_or_else(toolkit::libraries, |path| vec![path.into()]);
            paths.into_iter().map(|path| (path, OnceLock::new())).collect()
        });
        let loaded = candidates.iter().filter_map(|(path, loaded)| {
            // SAFETY: these are NVRTC's file names, or the user's own choice.
            loaded.get_or_init(|| unsafe { Self::open(path) }.ok()).as_ref()
        });
        Self::best(loaded, capability, driver).map_err(|unsuited| Error::NoNvrtc {
            reason: match (unsuited, &candidates[..]) {
                (Some(reason), _) => reason,
                (None, [(named, _)]) => format!("{} is not a library that has it", named.display()),
                _ => format!(
                    "it is not under {}, nor on the library path",
                    ROOT_VARIABLES.join(", ")
                ),
            },
        })
    }

    /// The first that makes machine code for the device and that the driver loads, or else the first
    /// whose PTX will do. The error says why the first that there is won't.
    pub(super) fn best<'a>(
        mut loaded: impl Iterator<Item = &'a Self> + Clone,
        capability: u32,
        driver: u32,
    ) -> std::result::Result<&'a Self, Option<String>> {
        let mut usable = loaded
            .clone()
            .filter(|nvrtc| nvrtc.version.0 <= driver && nvrtc.newest_up_to(capability).is_some());
        let exact = usable.clone().find(|nvrtc| nvrtc.newest_up_to(capability) == Some(capability));
        exact.or_else(|| usable.next()).ok_or_else(|| {
            let Self { version: (major, minor), path, .. } = loaded.next()?;
            let limit = if *major > driver {
                format!("a driver for CUDA {driver}")
            } else {
                format!("sm_{capability}")
            };
            Some(format!(
                "{} is version {major}.{minor}, which is too new for {limit}",
                path.display()
            ))
        })
    }

    /// The newest architecture that it knows and such a device runs.
    pub fn newest_up_to(&self, capability: u32) -> Option<u32> {
        let known = self
            .architectures
            .iter()
            .map(|&known| known as u32)
            .filter(|&known| known <= capability);
        known.max_by_key(|&known| (runs_on(capability, known, None, false), known))
    }

    /// # Safety
    /// The library at `path` is NVRTC, or is harmless to load.
    pub(super) unsafe fn open(path: &Path) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the caller's promise; each symbol gets its documented signature.
        unsafe {
            let library = Library::new(path)?;
            let mut count = 0;
            library
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("nvrtcGetNumSupportedArchs")?(
                &mut count,
            );
            let mut architectures = vec![0; count as usize];
            let list = *library
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("nvrtcGetSupportedArchs")?;
            list(architectures.as_mut_ptr());
            let (mut major, mut minor) = (0, 0);
            library.get::<unsafe extern "C" fn(*mut u32, *mut u32) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            let path = file_of(list as *const c_void).unwrap_or_else(|| path.into());
            Ok(Self {
                create: *library.get("nvrtcCreateProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                add_name: *library.get("nvrtcAddNameExpression")?,
                compile: *library.get("nvrtcCompileProgram")?,
                lowered_name: *library.get("nvrtcGetLoweredName")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                ptx: (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                architectures,
                version: (major, minor),
                include_dirs: toolkit::include_dirs(&path),
                _builtins: Library::new(
                    path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")),
                )
                .ok(),
                path,
                _library: library,
            })
        }
    }

    /// Compiles `unit`, with `headers` as pairs of name and text. The inner error is the log.
    pub fn run(
        &self,
        unit: &str,
        headers: &[(&str, String)],
        options: &[String],
        names: &[String],
    ) -> Result<std::result::Result<Built, String>> {
        let (unit, names) = (c_strings([unit])?.remove(0), c_strings(names)?);
        let lists = [
            c_strings(headers.iter().map(|header| header.0))?,
            c_strings(headers.iter().map(|header| &header.1))?,
            c_strings(options)?,
        ];
        let [header_names, texts, options] =
            lists.each_ref().map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        // A name in no real folder, so that the working directory is not searched for headers.
        let (name, count) = (c"/devsession/unit.cu".as_ptr(), headers.len() as c_int);
        let mut program = null_mut();
        // SAFETY: every string outlives the program, which is destroyed once, after its last use,
        // and each output is given the size that NVRTC named.
        unsafe {
            let code = (self.create)(
                &mut program,
                unit.as_ptr(),
                name,
                count,
                texts.as_ptr(),
                header_names.as_ptr(),
            );
            if code != 0 {
                return Ok(Err(format!("nvrtcCreateProgram failed with error {code}")));
            }
            let read = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size + 1];
                get_bytes(program, bytes.as_mut_ptr());
                bytes.truncate(size);
                bytes
            };
            let text =
                |output| String::from_utf8_lossy(&read(output)).trim_end_matches('\0').to_owned();
            let symbol = |name: &CString| {
                let mut lowered = null();
                (self.lowered_name)(program, name.as_ptr(), &mut lowered);
                if lowered.is_null() {
                    String::new()
                } else {
                    CStr::from_ptr(lowered).to_string_lossy().into_owned()
                }
            };
            names.iter().for_each(|name| _ = (self.add_name)(program, name.as_ptr()));
            let outcome = match (self.compile)(program, options.len() as c_int, options.as_ptr()) {
                0 => Ok(Built {
                    ptx: read(self.ptx),
                    cubin: read(self.cubin),
                    symbols: names.iter().map(symbol).collect(),
                }),
                _ => Err(text(self.log)),
            };
            (self.destroy)(&mut program);
            Ok(outcome)
        }
    }
}
