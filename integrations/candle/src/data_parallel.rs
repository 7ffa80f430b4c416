//! Data parallelism: keeps model replicas identical while each rank trains on different data.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Error, Result, Var, bail};
use candle_nn::VarMap;
use ringleader::{Call, Communicator, Op, Operation};

use crate::collectives::Collectives;
use crate::storage::OwnedStorage;
use crate::tensor_call::TensorCall;

/// Overwrites the variables of `model` on every rank with those of rank `root`. Call it before training:
/// candle cannot seed its CPU random generator, so each process initialises a model differently.
pub fn broadcast_variables(comm: &Communicator, model: &VarMap, root: usize) -> Result<()> {
    let (variables, signature) = sort_variables(model);
    comm.run(Call::barrier().shape(&signature)).map_err(Error::wrap)?;
    variables.iter().try_for_each(|variable| variable.set(&variable.detach().broadcast(comm, root)?))
}

/// Replaces the gradient of each variable of `model` with its mean over all ranks, using fused all-reduces.
///
/// A gradient that exists on only some ranks counts as zero on the others. A gradient that exists on no
/// rank stays absent. A variable name, shape or dtype that differs between ranks is an error.
pub fn average_gradients(comm: &Communicator, model: &VarMap, gradients: &mut GradStore) -> Result<()> {
    let (mut variables, signature) = sort_variables(model);
    let mut is_used: Vec<_> = variables.iter().map(|variable| gradients.get(variable).is_some()).collect();
    comm.run(Call::all_reduce(&mut is_used, Op::Or).shape(&signature)).map_err(Error::wrap)?;
    let mut is_used = is_used.into_iter();
    variables.retain(|_| is_used.next() == Some(true));

    // Copy the gradients, because they may share storage. Each original is freed after it is copied.
    let copy_gradient = |variable: &Var| match gradients.remove(variable) {
        Some(gradient) if gradient.shape() != variable.shape() || gradient.dtype() != variable.dtype() => {
            bail!(
                "a gradient is {gradient:?}, expected the shape and dtype of its variable {:?}",
                variable.as_tensor()
            )
        }
        Some(gradient) => OwnedStorage::copy_tensor(&gradient),
        None => OwnedStorage::allocate_zeros(variable.shape().clone(), variable.dtype(), variable.device()),
    };
    let tensor_call = TensorCall(comm, Operation::AllReduce);
    let mut means: Vec<_> = tensor_call.run_preparation(|| variables.iter().map(copy_gradient).collect())?;
    let buffers: Vec<_> =
        tensor_call.run_preparation(|| means.iter_mut().map(OwnedStorage::as_buffer_mut).collect())?;
    comm.all_reduce_many(buffers, Op::Mean).map_err(Error::wrap)?;
    for (variable, mean) in variables.iter().zip(means) {
        gradients.insert(variable, mean.into_tensor(variable.device())?);
    }
    Ok(())
}

/// Returns the distinct variables sorted by name, because `VarMap`'s iteration order differs between
/// processes. The signature, for comparison between ranks, encodes each name, shape and dtype, and which
/// names refer to the same variable.
fn sort_variables(model: &VarMap) -> (Vec<Var>, Vec<usize>) {
    let variables = model.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    let mut named_variables: Vec<_> = variables.iter().collect();
    named_variables.sort_by_key(|&(name, _)| name);
    let (mut distinct_variables, mut indices, mut signature) = (Vec::new(), HashMap::new(), Vec::new());
    for (name, variable) in named_variables {
        let index = *indices.entry(variable.id()).or_insert_with(|| {
            distinct_variables.push(variable.clone());
            distinct_variables.len() - 1
        });
        signature.extend([index, variable.dtype() as usize, name.len(), variable.rank()]);
        signature.extend(name.bytes().map(usize::from).chain(variable.dims().iter().copied()));
    }
    (distinct_variables, signature)
}
