//! A mock of `libcuda.so` and `libnccl.so.2`, so that the real backend code runs without a GPU.
//! Symlink this library under both names.
//!
//! It transfers real data, and enforces the constraints of the real libraries:
//!
//! - Device memory cannot be dereferenced on the host, and every access is bounds-checked.
//! - Each stream runs on its own thread, so a missing synchronization produces an incorrect result.
//! - A unique ID is valid for one communicator, and two ranks on one GPU are rejected.
//! - Every NCCL call returns `ncclInProgress`, and is enqueued on its stream only after it is polled.
//! - NCCL launches from a thread of its own, on which the per-thread stream handle denotes another stream.
//! - Minimum and maximum drop NaN, and fp8 saturates.
//! - Call arguments are not compared between ranks, and a peer's failure blocks a call until it is aborted.
//!
//! It is configured by the environment variables `MOCK_GPUS` (default 8), `MOCK_COMPUTE_MAJOR` (9) and
//! `MOCK_NCCL_VERSION` (22803). `MOCK_NCCL_FAULT` makes one step fail: `kernel` (which ends without output),
//! `finalize` or `abort`.

#![allow(
    non_snake_case,
    clippy::missing_safety_doc,
    unsafe_op_in_unsafe_fn,
    reason = "the crate implements the C APIs of cuda.h and nccl.h"
)]

mod arithmetic;
mod driver;
mod mesh;
mod nccl;

fn read_env_setting(name: &str, default: i32) -> i32 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
