//! Finds NVRTC and the toolkit's headers at run time, and wraps one compilation.

use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

const ROOT_VARIABLES: [&str; 5] =
    ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_LIBRARY_PATH", "CONDA_PREFIX"];
const USUAL_ROOTS: [&str; 2] = ["/usr/local/cuda", "/opt/cuda"];
const FILE_NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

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
    pub architectures: Vec<c_int>,
    pub include_dirs: Vec<PathBuf>,
    _library: Library,
}

pub(super) struct Output {
    pub ptx: String,
    /// Empty for a virtual architecture.
    pub cubin: Vec<u8>,
    /// The symbol of each name expression.
    pub symbols: Vec<String>,
}

/// Where a toolkit may be, the user's choices first.
fn roots() -> Vec<PathBuf> {
    let named = ROOT_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let with_nvcc = std::env::split_paths(&path).filter(|folder| folder.join("nvcc").is_file());
    let with_nvcc = with_nvcc.filter_map(|folder| folder.parent().map(Path::to_path_buf));
    named.chain(with_nvcc).chain(USUAL_ROOTS.map(PathBuf::from)).collect()
}

/// The toolkit's headers: those beside the loaded library if there are any, as they match it.
fn include_dirs(function: *const c_void) -> Vec<PathBuf> {
    // SAFETY: `dladdr` fills in the zeroed struct, whose file name is then a C string.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut info) != 0)
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
    };
    let beside = library.and_then(|path| {
        Some(Path::new(&path).canonicalize().ok()?.parent()?.parent()?.to_path_buf())
    });
    let target = format!("targets/{}-linux/include", std::env::consts::ARCH);
    let mut folders = beside
        .into_iter()
        .chain(roots())
        .flat_map(|root| [root.join("include"), root.join(&target)]);
    let folder = folders.find(|folder| folder.join("cuda_fp16.h").is_file());
    folder.map_or(vec![], |folder| vec![folder.join("cccl"), folder])
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
        LOADED.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        let candidates = match std::env::var_os("DEVSESSION_NVRTC") {
            Some(path) => vec![PathBuf::from(path)],
            None => {
                let folders =
                    roots().into_iter().flat_map(|root| [root.join("lib64"), root.join("lib")]);
                folders
                    .chain([PathBuf::new()])
                    .flat_map(|folder| FILE_NAMES.map(|name| folder.join(name)))
                    .collect()
            }
        };
        // SAFETY: these are NVRTC's file names, or the user's own choice.
        let found = candidates.iter().find_map(|path| unsafe { Self::open(path) }.ok());
        found.ok_or_else(|| Error::NoNvrtc {
            reason: match &candidates[..] {
                [named] => format!("{} is not a library that has it", named.display()),
                _ => format!(
                    "it is not under {}, nor on the library path",
                    ROOT_VARIABLES.join(", ")
                ),
            },
        })
    }

    /// # Safety
    /// The library at `path` is NVRTC, or is harmless to load.
    unsafe fn open(path: &Path) -> std::result::Result<Self, libloading::Error> {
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
                include_dirs: include_dirs(list as *const c_void),
                _library: library,
            })
        }
    }

    /// Compiles `unit`, with `headers` as pairs of name and text. The error is the log.
    pub fn run(
        &self,
        unit: &CStr,
        headers: &[(CString, CString)],
        options: &[CString],
        names: &[CString],
    ) -> std::result::Result<Output, String> {
        let (header_names, texts): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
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
                return Err(format!("nvrtcCreateProgram failed with error {code}"));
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
                0 => Ok(Output {
                    ptx: text(self.ptx),
                    cubin: read(self.cubin),
                    symbols: names.iter().map(symbol).collect(),
                }),
                _ => Err(text(self.log)),
            };
            (self.destroy)(&mut program);
            outcome
        }
    }
}
