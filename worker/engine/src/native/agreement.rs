//! Checks that all ranks make the same call, for the backends that compare nothing themselves.

use ringleader_core::call::Call;
use ringleader_core::error::Result;

use super::NativeBackend;
use crate::wait::Waiter;

/// The byte counts of an uneven all-to-all. They differ between ranks, so the signature cannot cover them.
#[derive(Clone)]
pub struct PairCounts {
    send_bytes: Vec<u64>,
    receive_bytes: Vec<u64>,
}

impl PairCounts {
    /// Returns `None` for any other call.
    #[inline]
    pub fn from_call(call: &Call<'_>) -> Option<Self> {
        let to_bytes = |counts: &[usize]| {
            counts.iter().map(|count| (count * call.output.dtype().size()) as u64).collect()
        };
        Some(Self { receive_bytes: to_bytes(call.receive_counts?), send_bytes: to_bytes(call.counts?) })
    }
}

impl NativeBackend {
    /// Returns once every rank is known to have the signature of `waiter`, and to expect from each peer as many
    /// elements as that peer sends.
    pub fn verify_agreement(&mut self, counts: Option<&PairCounts>, waiter: &mut Waiter<'_>) -> Result<()> {
        if let Some(PairCounts { send_bytes, receive_bytes }) = counts {
            let mut declared_bytes = vec![0u64; receive_bytes.len()];
            self.run_collective(&Call::all_to_all(send_bytes, &mut declared_bytes), waiter)?;
            let mut pairs = declared_bytes.into_iter().zip(receive_bytes.iter().copied()).enumerate();
            if let Some((peer, (sent, expected))) = pairs.find(|(_, (sent, expected))| sent != expected) {
                let (context, element_type) = (waiter.get_context(), waiter.get_signature().dtype.into());
                return Err(context
                    .make_count_mismatch(peer, (sent, element_type), (expected, element_type))
                    .into());
            }
        }
        // Every message of the barrier carries the signature.
        self.run_collective(&Call::barrier(), waiter)
    }
}
