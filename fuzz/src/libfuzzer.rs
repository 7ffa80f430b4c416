//! The libFuzzer binary that `fuzz/run` builds with cargo-fuzz.

#![no_main]

libfuzzer_sys::fuzz_target!(init: ringleader_fuzz::write_samples(), |input: &[u8]| {
    ringleader_fuzz::run(input);
});
