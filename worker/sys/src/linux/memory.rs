//! Anonymous shared memory, private pages and the heap's trim threshold.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::{fs, mm};

/// Creates a zeroed, sealed memfd of size `bytes`. Its pages are allocated on first access, and freed when
/// the last descriptor and mapping are closed.
pub fn create_memfd(bytes: usize) -> io::Result<OwnedFd> {
    let memory = fs::memfd_create("ringleader", fs::MemfdFlags::CLOEXEC | fs::MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memory, bytes as u64)?;
    fs::fcntl_add_seals(&memory, fs::SealFlags::SHRINK | fs::SealFlags::SEAL)?;
    Ok(memory)
}

/// A shared memory mapping, which forked children do not inherit.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a `Mapping` holds only an address and a length. Users synchronize through atomics in the memory.
unsafe impl Send for Mapping {}
// SAFETY: `&Mapping` exposes only raw pointers, whose users synchronize through atomics in the memory.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(memory: &OwnedFd, len: usize) -> io::Result<Self> {
        if fs::fstat(memory)?.st_size as u64 != len as u64 {
            return Err(io::Error::other(format!("the memfd's size differs from the expected {len} bytes")));
        }
        let protection = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start =
            unsafe { mm::mmap(std::ptr::null_mut(), len, protection, mm::MapFlags::SHARED, memory, 0)? };
        let mapping = Self { start: NonNull::new(start.cast()).expect("mmap succeeded"), len };
        // SAFETY: the range is exactly the new mapping, which a forked child never accesses.
        unsafe { mm::madvise(start, len, mm::Advice::LinuxDontFork)? };
        Ok(mapping)
    }

    /// Returns a pointer to the `len` bytes at `offset`. Panics if they are out of bounds.
    #[inline]
    pub fn get_pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        self.start.as_ptr().wrapping_add(offset)
    }
}

/// Zeroed private memory whose pages are allocated on first access. The heap allocator would instead zero
/// an entire reused block in every epoch.
pub struct AnonymousPages(Mapping);

impl AnonymousPages {
    pub fn new(len: usize) -> io::Result<Self> {
        let protection = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, protection, mm::MapFlags::PRIVATE)? };
        Ok(Self(Mapping { start: NonNull::new(start.cast()).expect("mmap succeeded"), len }))
    }

    #[inline]
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is private, and the slice borrows `self` mutably.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every view of the mapping borrows `self`, so none outlives it.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Raises glibc's dynamic trim threshold. quinn and rustls allocate for every packet, and glibc would
/// repeatedly return those pages to the kernel and fault them in again. Freeing an 8 MiB block sets the
/// threshold to twice that size, unless the user has configured it. The block's pages are never accessed.
pub fn raise_malloc_trim_threshold() {
    let mut block = Vec::<u8>::new();
    let _ = block.try_reserve_exact(8 << 20);
    std::hint::black_box(block);
}
