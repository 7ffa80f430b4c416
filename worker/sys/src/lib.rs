//! The lowest layer of Ringleader's worker: everything that is specific to Linux or to a processor.

#[cfg(not(target_os = "linux"))]
compile_error!("Ringleader requires `target_os = \"linux\"`; a port must reimplement the `linux` module");

pub mod cache;
pub mod clock;
#[cfg(target_os = "linux")]
pub mod linux;
