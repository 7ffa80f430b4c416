//! Checks that no input causes a panic. An input's first byte selects the fuzz target for the other bytes.
//!
//! `fuzz/run` runs libFuzzer. The unit test mutates the samples randomly, with a fixed seed.

mod samples;

use ringleader_shared::call::Signature;
use ringleader_shared::frame::decode_message;

/// Passes `input` to its fuzz target. Returns whether the target decoded any of it.
pub fn run_input(input: &[u8]) -> bool {
    let Some((target_index, bytes)) = input.split_first() else { return false };
    match target_index % 5 {
        0 => decode_message(bytes)
            .is_ok_and(|script| !ringleader_coordinator::fuzz::run_script(script).is_empty()),
        1 => decode_message(bytes)
            .map(|messages| {
                ringleader::fuzz::handle_coordinator_messages(samples::make_join_request(1, "2:4"), messages)
            })
            .is_ok(),
        2 => ringleader::fuzz::receive_peer_bytes(bytes) > 0,
        3 => ringleader::fuzz::parse_settings(&String::from_utf8_lossy(bytes)) > 0,
        _ => decode_message(bytes).ok().and_then(Signature::unpack).map(|call| call.to_string()).is_some(),
    }
}

/// Writes the samples to the seed corpus directory `FUZZ_CORPUS`, if that variable is set.
pub fn write_samples() {
    let Some(corpus_directory) = std::env::var_os("FUZZ_CORPUS").map(std::path::PathBuf::from) else {
        return;
    };
    for (index, sample) in samples::make_samples().iter().enumerate() {
        std::fs::write(corpus_directory.join(format!("sample-{index}")), sample)
            .expect("the FUZZ_CORPUS directory must be writable");
    }
}

#[test]
fn mutated_samples_do_not_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for sample in samples::make_samples() {
        assert!(run_input(&sample), "the fuzz target rejected the unmodified sample {sample:?}");
        let mut make_mutated_sample = || {
            let mut bytes = sample.clone();
            for _ in 0..rng.usize(1..4) {
                // bincode varints: a small value, an arbitrary byte, `u32::MAX` and `u64::MAX`.
                let replacements = [
                    vec![rng.u8(..6)],
                    vec![rng.u8(..)],
                    [&[252][..], &[255; 4]].concat(),
                    [&[253][..], &[255; 8]].concat(),
                ];
                let index = rng.usize(1..bytes.len());
                bytes.splice(index..=index, rng.choice(replacements).unwrap());
            }
            bytes
        };
        let accepted_count = (0..3000).filter(|_| run_input(&make_mutated_sample())).count();
        assert!(
            accepted_count > 100,
            "expected more than 100 of 3000 mutations to decode, got {accepted_count}"
        );
    }
}
