//! Sends and receives.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringleader::{Call, Operation};

use super::group::Group;
use super::operands::{Operands, get_single_item};
use super::outcome::{Order, StartedCall};
use crate::arguments::to_usize;
use crate::calls::convert_receipt;
use crate::contiguous_buffer::{Access, ContiguousBuffer};
use crate::handle::{Handle, ReturnValue};
use crate::tensor::{Device, Tensor};

/// The size up to which copying a send's tensor is faster than locking its storage.
const MAX_COPIED_SEND_BYTES: usize = 16 << 10;

pub struct Message {
    operation: Operation,
    buffer: ContiguousBuffer<Tensor>,
    /// `None` for a receive from any rank.
    peer: Option<usize>,
    tag: u64,
}

impl Message {
    /// Validates the arguments of a send or a receive, and adds its tensor to `operands`.
    pub fn new(
        operands: &mut Operands,
        operation: Operation,
        tensors: &[Bound<'_, PyAny>],
        peer: Option<i64>,
        tag: i32,
    ) -> PyResult<Self> {
        let object = get_single_item("tensors", tensors)?;
        let peer = peer.map(|peer| to_usize("peer", peer)).transpose()?;
        if peer.is_none() && operands.record_device(object)? {
            return Err(PyValueError::new_err("`source` must be a rank for a CUDA tensor, got None"));
        }
        let (mut tensor, mut access) = if operation == Operation::Send {
            operands.results.push(object.clone().unbind());
            (operands.borrow_input(object)?, Access::Read)
        } else {
            (operands.borrow_output(object)?, Access::Update)
        };
        if access == Access::Read
            && tensor.device == Device::Host
            && tensor.get_byte_count() <= MAX_COPIED_SEND_BYTES
        {
            access = Access::Snapshot;
        } else {
            tensor.lock_storage(object.py())?;
        }
        let element_and_device = tensor.get_element_and_device();
        let buffer =
            ContiguousBuffer::new(vec![tensor], element_and_device, access).map_err(PyValueError::new_err)?;
        Ok(Self { operation, buffer, peer, tag: tag.cast_unsigned().into() })
    }

    /// Starts a message on a CPU tensor.
    pub fn start_transfer(self, py: Python<'_>, group: &Group, operands: Operands) -> PyResult<StartedCall> {
        let Self { operation, buffer, peer, tag } = self;
        let handle = group.with_communicator(py, None, |comm| {
            Ok(match (operation, peer) {
                (Operation::Send, Some(peer)) => {
                    Handle::new(comm.name(), comm.send_async(buffer, peer, tag), |_| ReturnValue::Unit)
                }
                _ => Handle::new(comm.name(), comm.receive_async(buffer, peer, tag), |(buffer, receipt)| {
                    convert_receipt(&buffer, receipt)
                }),
            })
        })?;
        Ok(StartedCall {
            handle: Py::new(py, handle)?,
            order: Order::Unordered,
            results: operands.results,
            source: None,
        })
    }

    fn as_call(&mut self) -> Call<'_> {
        match (self.operation, self.peer) {
            (Operation::Send, Some(peer)) => Call::send(self.buffer.as_input(), peer, self.tag),
            _ => Call::receive(self.buffer.as_output(), self.peer, self.tag),
        }
    }
}

/// Enqueues `messages` on CUDA tensors as one batch, so that their order cannot cause a deadlock.
pub fn enqueue_messages(
    group: &Group,
    device: &Bound<'_, PyAny>,
    operands: Operands,
    mut messages: Vec<Message>,
) -> PyResult<StartedCall> {
    group
        .with_communicator(device.py(), None, |comm| comm.batch(messages.iter_mut().map(Message::as_call)))?;
    let source = messages
        .iter()
        .rfind(|message| message.operation == Operation::Receive)
        .and_then(|receive| receive.peer);
    Ok(StartedCall { source, ..StartedCall::from_stream(group, device, operands, messages)? })
}
