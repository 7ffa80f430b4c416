//! Compares gradients through collectives with candle's single-process gradients of the summed losses.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Init, VarMap};
use libtest_mimic::Trial;
use ringleader::{Communicator, Op};
use ringleader_candle::{Collectives, ColumnParallel, average_gradients, broadcast_variables};

use crate::{assert_close, assert_fails, make_rank_trial, make_seeded_tensor};

pub fn list_trials() -> Vec<Trial> {
    vec![
        make_rank_trial("gradients::collective_gradients_match_reference", &[3], run_collective_gradients),
        make_rank_trial(
            "gradients::average_gradients_computes_mean_over_ranks",
            &[3],
            run_gradient_averaging,
        ),
        make_rank_trial("gradients::tied_variable_is_averaged_once", &[2], run_tied_variable_averaging),
        make_rank_trial("gradients::different_backward_orders_fail", &[2], run_different_backward_orders),
        make_rank_trial(
            "gradients::pending_collective_does_not_change_label",
            &[2],
            run_forward_with_pending_collectives,
        ),
    ]
}

type TensorResult = candle_core::Result<Tensor>;

/// Compares the gradients of `run_parallel` and `run_serial`. The latter computes one rank's result from all
/// inputs, and rank `r`'s input has the shape `shapes[r]`.
fn check_gradient(
    comm: &Communicator,
    shapes: [[usize; 2]; 3],
    run_parallel: impl Fn(&Tensor) -> TensorResult,
    run_serial: impl Fn(&[Var], usize) -> TensorResult,
) -> Result<()> {
    let make_input = |rank: usize| anyhow::Ok(Var::from_tensor(&make_seeded_tensor(rank, &shapes[rank])?)?);
    let compute_loss = |result: Tensor, rank| {
        anyhow::Ok((result.sqr()? * make_seeded_tensor(10 + rank, result.dims())?)?.sum_all()?)
    };
    let inputs = [make_input(0)?, make_input(1)?, make_input(2)?];
    let losses =
        (0..3).map(|rank| compute_loss(run_serial(&inputs, rank)?, rank)).collect::<Result<Vec<_>>>()?;
    let expected = Tensor::stack(&losses, 0)?.sum_all()?.backward()?;

    let local_input = &inputs[comm.rank()];
    let actual = compute_loss(run_parallel(local_input)?, comm.rank())?.backward()?;
    assert_close(
        actual.get(local_input).unwrap(),
        expected.get(local_input).unwrap_or(&local_input.zeros_like()?),
        1e-5,
    )
}

fn run_collective_gradients() -> Result<()> {
    let comm = &ringleader::join()?;
    let concatenate_inputs =
        |inputs: &[Var], dim| Tensor::cat(&inputs.iter().map(Var::as_tensor).collect::<Vec<_>>(), dim);
    let sum_inputs = |inputs: &[Var]| inputs[0].add(&inputs[1])?.add(&inputs[2]);
    let even_shapes = [[6, 3]; 3];
    for (op, divisor) in [(Op::Sum, 1.0), (Op::Mean, 3.0)] {
        check_gradient(
            comm,
            even_shapes,
            |local_input| local_input.all_reduce(comm, op),
            |inputs, _| sum_inputs(inputs)? / divisor,
        )?;
        for (dim, size) in [(0, 2), (1, 1)] {
            let run_serial =
                |inputs: &[Var], rank| sum_inputs(inputs)?.narrow(dim, rank * size, size)? / divisor;
            check_gradient(
                comm,
                even_shapes,
                |local_input| local_input.reduce_scatter(comm, op, dim),
                run_serial,
            )?;
        }
    }
    for dim in [0, 1] {
        check_gradient(
            comm,
            even_shapes,
            |local_input| local_input.all_gather(comm, dim),
            |inputs, _| concatenate_inputs(inputs, dim),
        )?;
    }
    let uneven_shapes = [[2, 3], [2, 1], [2, 2]];
    check_gradient(
        comm,
        uneven_shapes,
        |local_input| local_input.all_gather_uneven(comm, 1, &[3, 1, 2]),
        |inputs, _| concatenate_inputs(inputs, 1),
    )?;
    let run_serial =
        |inputs: &[Var], rank: usize| sum_inputs(inputs)?.narrow(0, [0, 3, 4][rank], [3, 1, 2][rank]);
    check_gradient(
        comm,
        even_shapes,
        |local_input| local_input.reduce_scatter_uneven(comm, Op::Sum, 0, &[3, 1, 2]),
        run_serial,
    )?;
    check_gradient(
        comm,
        even_shapes,
        |local_input| local_input.broadcast(comm, 1),
        |inputs, _| Ok(inputs[1].as_tensor().clone()),
    )?;
    check_gradient(
        comm,
        even_shapes,
        |local_input| local_input.all_to_all(comm, 1, 0),
        |inputs, rank| concatenate_inputs(inputs, 0)?.narrow(1, rank, 1),
    )?;

    let maximum = Var::new(1.0f32, &Device::Cpu)?.all_reduce(comm, Op::Max)?;
    assert_fails(maximum.backward(), "max has no gradient");
    Ok(())
}

fn run_different_backward_orders() -> Result<()> {
    let comm = ringleader::join()?;
    let compute_loss = |scale: f64| Var::new(1.0f32, &Device::Cpu)?.all_reduce(&comm, Op::Sum)? * scale;
    let losses = [compute_loss(1.0)?, compute_loss(100.0)?];
    assert_fails((&losses[comm.rank()] + &losses[1 - comm.rank()])?.backward(), "layout");
    Ok(())
}

/// Rank 0's asynchronous collectives are pending during its forward pass, and rank 1's have completed.
fn run_forward_with_pending_collectives() -> Result<()> {
    let comm = ringleader::join()?;
    let input = Var::ones((1, 2), DType::F32, &Device::Cpu)?;
    let layer = ColumnParallel::new(input.detach(), None, &comm);
    if comm.rank() == 1 {
        Tensor::receive(&comm, 0, 0, &Device::Cpu)?;
    }
    let _handles = [(); 2].map(|()| comm.all_reduce_async(vec![1f32], Op::Sum));
    if comm.rank() == 1 {
        comm.wait_all()?;
    }
    let output = layer.forward(&input)?;
    if comm.rank() == 0 {
        input.send(&comm, 1, 0)?;
    }
    assert_eq!(output.backward()?.get(&input).unwrap().to_vec2::<f32>()?, [[2.0; 2]]);
    Ok(())
}

fn run_tied_variable_averaging() -> Result<()> {
    let (comm, model) = (ringleader::join()?, VarMap::new());
    let variable = Var::ones((2, 3), DType::F32, &Device::Cpu)?;
    model.data().lock().unwrap().extend(["embedding", "head"].map(|name| (name.into(), variable.clone())));
    let mut gradients = (variable.as_tensor() * (1.0 + comm.rank() as f64))?.sum_all()?.backward()?;
    average_gradients(&comm, &model, &mut gradients)?;
    assert_eq!(gradients.get(&variable).unwrap().to_vec2::<f32>()?, [[1.5; 3]; 2]);

    gradients.insert(&variable, variable.detach().t()?);
    assert_fails(average_gradients(&comm, &model, &mut gradients), "expected the shape and dtype");
    Ok(())
}

fn run_gradient_averaging() -> Result<()> {
    let comm = ringleader::join()?;
    let (rank, model) = (comm.rank() as f64, VarMap::new());
    let add_variable = |name: &str, dtype| model.get(5, name, Init::Const(rank), dtype, &Device::Cpu);
    // Variables of identical shape detect ranks that iterate over the `VarMap` in different orders.
    let same_shape_variables = (0..20)
        .map(|index| add_variable(&format!("layer{index}"), DType::F32))
        .collect::<Result<Vec<_>, _>>()?;
    let (f64_variable, single_rank_variable, unused) = (
        add_variable("f64", DType::F64)?,
        add_variable("single_rank", DType::F32)?,
        add_variable("unused", DType::F32)?,
    );
    broadcast_variables(&comm, &model, 2)?;
    assert_eq!(single_rank_variable.to_vec1::<f32>()?, [2.0; 5]);

    let mut loss = (&f64_variable * rank)?.to_dtype(DType::F32)?;
    for (index, variable) in same_shape_variables.iter().enumerate() {
        loss = (loss + (variable * (rank + index as f64))?)?;
    }
    if comm.rank() == 1 {
        loss = (loss + (&single_rank_variable * 6.0)?)?;
    }
    let mut gradients = loss.sum_all()?.backward()?;
    average_gradients(&comm, &model, &mut gradients)?;
    for (index, variable) in same_shape_variables.iter().enumerate() {
        assert_eq!(gradients.get(variable).unwrap().to_vec1::<f32>()?, [1.0 + index as f32; 5]);
    }
    assert_eq!(gradients.get(&f64_variable).unwrap().to_vec1::<f64>()?, [1.0; 5]);
    assert_eq!(gradients.get(&single_rank_variable).unwrap().to_vec1::<f32>()?, [2.0; 5]);
    assert!(gradients.get(&unused).is_none());

    add_variable(&format!("only on rank {rank}"), DType::F32)?;
    assert_fails(average_gradients(&comm.group("other", 0..3)?.unwrap(), &model, &mut gradients), "layout");
    Ok(())
}
