//! Locates and loads the NCCL shared library, and binds the functions that this crate uses.
//!
//! cudarc's NCCL binding is unsuitable: it does not try the file name that NVIDIA ships, accepts no path,
//! panics if the library is missing, and with candle's features links NCCL at build time.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use libloading::os::unix::{Library as Loaded, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;
use ringleader_shared::gpu::format_nccl_version;

use ringleader_core::error::{Error, Result};

const FILE_NAME: &str = "libnccl.so.2";

/// Older releases keep a non-blocking call's state in the calling thread's thread-local storage.
const MIN_VERSION: u32 = 22700;

/// The release whose `ncclConfig_t` has the fields of [`CommConfig`].
const CONFIG_VERSION: u32 = 21800;

/// The number of distinct paths from which a process can load NCCL. A library is never unloaded.
const MAX_LIBRARIES: usize = 64;

pub type Comm = *mut c_void;
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const IN_PROGRESS: Status = 7;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// A prefix of `ncclConfig_t`. NCCL uses default values for the remaining fields.
#[repr(C)]
pub struct CommConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// `cgaClusterSize`, `minCTAs` and `maxCTAs`.
    kernel_shape: [c_int; 3],
    net_name: *const c_char,
    /// `splitShare` and `trafficClass`.
    extra_options: [c_int; 2],
}

impl CommConfig {
    /// Makes all NCCL calls non-blocking, so that any of them can be aborted.
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: CONFIG_VERSION,
        blocking: 0,
        kernel_shape: [c_int::MIN; 3],
        net_name: std::ptr::null(),
        extra_options: [c_int::MIN; 2],
    };
}

macro_rules! functions {
    ($($field:ident = $symbol:literal fn($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// The version code from `ncclGetVersion`, such as 22803 for 2.28.3.
            pub version: u32,
            _loaded: Loaded,
        }

        impl Library {
            fn bind_symbols(loaded: Loaded) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of nccl.h, and the functions live as long as `_loaded`.
                unsafe { Ok(Self { $($field: *loaded.get($symbol)?,)* version: 0, _loaded: loaded }) }
            }
        }
    };
}

// Argument order: buffers (as device addresses), count, data type, reduction operator if any, root or
// peer rank if any, communicator, stream.
functions! {
    get_version = b"ncclGetVersion" fn(*mut c_int) -> Status;
    get_unique_id = b"ncclGetUniqueId" fn(*mut UniqueId) -> Status;
    error_string = b"ncclGetErrorString" fn(Status) -> *const c_char;
    last_error = b"ncclGetLastError" fn(Comm) -> *const c_char;
    init_rank = b"ncclCommInitRankConfig" fn(*mut Comm, c_int, UniqueId, c_int, *mut CommConfig) -> Status;
    async_error = b"ncclCommGetAsyncError" fn(Comm, *mut Status) -> Status;
    finalize = b"ncclCommFinalize" fn(Comm) -> Status;
    abort = b"ncclCommAbort" fn(Comm) -> Status;
    group_start = b"ncclGroupStart" fn() -> Status;
    group_end = b"ncclGroupEnd" fn() -> Status;
    all_reduce = b"ncclAllReduce" fn(u64, u64, usize, c_int, c_int, Comm, usize) -> Status;
    reduce = b"ncclReduce" fn(u64, u64, usize, c_int, c_int, c_int, Comm, usize) -> Status;
    reduce_scatter = b"ncclReduceScatter" fn(u64, u64, usize, c_int, c_int, Comm, usize) -> Status;
    broadcast = b"ncclBroadcast" fn(u64, u64, usize, c_int, c_int, Comm, usize) -> Status;
    all_gather = b"ncclAllGather" fn(u64, u64, usize, c_int, Comm, usize) -> Status;
    send = b"ncclSend" fn(u64, usize, c_int, c_int, Comm, usize) -> Status;
    receive = b"ncclRecv" fn(u64, usize, c_int, c_int, Comm, usize) -> Status;
}

impl Library {
    /// Loads NCCL from `path` if given. Otherwise tries an already loaded copy, the system library and
    /// NVIDIA's Python wheel, in that order. Each `path` is loaded once; a failure is not cached.
    ///
    /// The error is a predicate, such as "has no NCCL", that the caller prefixes with "rank N".
    pub fn find_library(path: Option<&Path>) -> Result<&'static Self, String> {
        static LIBRARIES: Mutex<BTreeMap<Option<PathBuf>, &Library>> = Mutex::new(BTreeMap::new());
        let (mut libraries, key) = (LIBRARIES.lock(), path.map(PathBuf::from));
        if let Some(library) = libraries.get(&key) {
            return Ok(library);
        }
        if libraries.len() == MAX_LIBRARIES {
            return Err(format!("has already loaded NCCL from {MAX_LIBRARIES} paths, which is the limit"));
        }
        let library = &*Box::leak(Box::new(Self::load_library(path)?));
        libraries.insert(key, library);
        Ok(library)
    }

    /// Loads NCCL using the `nccl_path` of `config`. The error message is a complete sentence.
    pub fn from_path(path: Option<&Path>) -> Result<&'static Self> {
        Self::find_library(path).map_err(|reason| Error::Gpu(format!("this process {reason}")))
    }

    fn load_library(path: Option<&Path>) -> Result<Self, String> {
        // SAFETY: NCCL's initializers have no preconditions, and an explicit `path` is trusted user input.
        let open_library = |path: &Path| unsafe { Loaded::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        // For a file name without a directory, `dlopen` first searches the already loaded libraries.
        let loaded = match path {
            Some(directory) if directory.is_dir() => open_library(&directory.join(FILE_NAME)),
            Some(file) => open_library(file),
            None => open_library(FILE_NAME.as_ref()).or_else(|load_error| {
                find_wheel_directory()
                    .map_or(Err(load_error), |directory| open_library(&directory.join(FILE_NAME)))
            }),
        };
        let mut library = loaded.and_then(Self::bind_symbols).map_err(|cause| {
            let cause = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
            format!("has no NCCL ({cause}; install it, or set RINGLEADER_NCCL_PATH)")
        })?;
        let mut version = 0;
        // SAFETY: `version` is valid for writes.
        unsafe { (library.get_version)(&mut version) };
        library.version = version as u32;
        if library.version < MIN_VERSION {
            let [actual, expected] = [library.version, MIN_VERSION].map(format_nccl_version);
            Err(format!(
                "has NCCL {actual}, expected at least {expected}, because older releases cannot be polled or \
                 aborted from another thread"
            ))
        } else {
            Ok(library)
        }
    }

    /// Creates a unique ID. NCCL starts a bootstrap listener in this process, valid for one communicator.
    pub fn create_unique_id(&self) -> Result<[u8; 128]> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: `id` is valid for writes.
        self.check_status(unsafe { (self.get_unique_id)(&mut id) }).map(|_| id.0)
    }

    /// Converts `status` to `Ok(true)` for `SUCCESS`, `Ok(false)` for `IN_PROGRESS`, and otherwise an error.
    #[inline]
    pub fn check_status(&self, status: Status) -> Result<bool> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both functions return a static C string, and `ncclGetLastError` ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(status), (self.last_error)(std::ptr::null_mut())]
                .map(|pointer| CStr::from_ptr(pointer).to_string_lossy())
        };
        Err(Error::Gpu(format!("NCCL failed: {kind}: {detail}")))
    }
}

/// Returns the library directory of the `nvidia-nccl` wheel (installed by PyTorch) of `python3` in `PATH`.
fn find_wheel_directory() -> Option<PathBuf> {
    let script =
        "import importlib.util as u; print(list(u.find_spec('nvidia.nccl').submodule_search_locations)[0])";
    // Run in `/`, because Python would otherwise import modules from the current directory.
    let output =
        Command::new("python3").args(["-c", script]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| Path::new(String::from_utf8_lossy(&output.stdout).trim_end()).join("lib"))
}
