//! Compares sharded layers with unsharded ones, and checks checkpoint loading.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Module, Tensor, Var};
use candle_nn::Linear;
use libtest_mimic::Trial;
use ringleader_candle::{Checkpoint, ColumnParallel, RowParallel, Vocabulary, share};

use crate::{assert_close, assert_fails, make_rank_trial, make_seeded_tensor, make_trial};

pub fn list_trials() -> Vec<Trial> {
    vec![
        make_rank_trial(
            "layers::sharded_output_matches_unsharded_output",
            &[1, 2, 3, 4],
            run_sharded_forward,
        ),
        make_rank_trial("layers::sharded_gradients_match_unsharded_gradients", &[3], run_sharded_backward),
        make_rank_trial("layers::rank_reads_only_its_shard", &[3], run_partial_checkpoint_read),
        make_rank_trial("layers::mismatched_layers_fail_on_all_ranks", &[2], run_mismatched_layers),
        make_rank_trial("layers::invalid_weights_and_logits_are_rejected", &[2], run_invalid_layers),
        make_trial("layers::io_errors_keep_their_cause_and_path", io_errors_keep_their_cause_and_path),
        make_trial(
            "layers::invalid_checkpoints_return_descriptive_errors",
            invalid_checkpoints_return_descriptive_errors,
        ),
    ]
}

/// Saves each tensor in a separate file in `directory`, as in a multi-file checkpoint.
fn save_tensors(
    directory: &Path,
    shapes: &[(&'static str, &[usize])],
) -> Result<HashMap<&'static str, Tensor>> {
    let save_tensor = |(seed, &(name, dims)): (usize, &(&'static str, &[usize]))| {
        let tensor = make_seeded_tensor(seed, dims)?;
        tensor.save_safetensors(name, directory.join(format!("{seed}.safetensors")))?;
        Ok((name, tensor))
    };
    shapes.iter().enumerate().map(save_tensor).collect()
}

fn open_checkpoint(path: &Path) -> candle_core::Result<Checkpoint> {
    Checkpoint::open(path, DType::F32, &Device::Cpu)
}

fn run_sharded_forward() -> Result<()> {
    let (comm, directory) = (ringleader::join()?, tempfile::tempdir()?);
    let shapes: [(_, &[_]); 5] = [
        ("up.weight", &[12, 5]),
        ("up.bias", &[12]),
        ("down.weight", &[5, 12]),
        ("down.bias", &[5]),
        ("vocabulary.weight", &[11, 5]),
    ];
    let full_tensors = save_tensors(directory.path(), &shapes)?;
    let make_linear = |name| {
        Linear::new(
            full_tensors[&*format!("{name}.weight")].clone(),
            full_tensors.get(&*format!("{name}.bias")).cloned(),
        )
    };
    let (checkpoint, input) = (open_checkpoint(directory.path())?, make_seeded_tensor(9, &[2, 7, 5])?);

    // With `unit` 4 there are only three units, so the fourth rank's shard is empty.
    for unit in [1, 4] {
        let up = ColumnParallel::load(&checkpoint, "up", unit, &comm)?;
        let down = RowParallel::load(&checkpoint, "down", unit, &comm)?;
        let expected = input.apply(&make_linear("up"))?.tanh()?.apply(&make_linear("down"))?;
        assert_close(&input.apply(&up)?.tanh()?.apply(&down)?, &expected, 1e-5)?;
    }
    assert_fails(
        RowParallel::load(&checkpoint, "down", 5, &comm),
        "expected a multiple of a nonzero `unit`, got unit 5",
    );

    let (vocabulary, logits) =
        (Vocabulary::load(&checkpoint, "vocabulary", &comm)?, input.apply(&make_linear("vocabulary"))?);
    assert_close(&vocabulary.forward(&input)?, &logits, 1e-5)?;
    assert_eq!(
        vocabulary.argmax(&vocabulary.own_logits(&input)?)?,
        logits.argmax(D::Minus1)?.flatten_all()?.to_vec1::<u32>()?
    );
    assert_eq!(
        vocabulary.argmax(&vocabulary.own_logits(&input.zeros_like()?)?)?,
        [0; 14],
        "ties resolve to the lowest token"
    );
    let tokens = [10u32, 0, 4, 4];
    assert_close(
        &vocabulary.embed(&tokens)?,
        &full_tensors["vocabulary.weight"].embedding(&Tensor::new(&tokens, &Device::Cpu)?)?,
        0.0,
    )?;
    assert_fails(vocabulary.embed(&[11]), "token 11 is out of range");
    Ok(())
}

/// Checks the gradients of a minimal language model: a tied embedding and head around one residual block.
fn run_sharded_backward() -> Result<()> {
    let comm = ringleader::join()?;
    let make_variable =
        |seed, dims: &[usize]| anyhow::Ok(Var::from_tensor(&make_seeded_tensor(seed, dims)?)?);
    let full_tensors = [
        make_variable(0, &[11, 5])?,
        make_variable(1, &[7, 5])?,
        make_variable(2, &[5, 7])?,
        make_variable(3, &[5])?,
    ];
    let tokens = [10u32, 0, 4, 4];
    let (ids, targets) = (Tensor::new(&tokens, &Device::Cpu)?, Tensor::new(&[3u32, 9, 1, 5], &Device::Cpu)?);
    let compute_gradients = |hidden: Tensor, up: &dyn Module, down: &dyn Module, head: &dyn Module| {
        let logits = head.forward(&(down.forward(&up.forward(&hidden)?.tanh()?)? + hidden)?)?;
        candle_nn::loss::cross_entropy(&logits, &targets)?.backward()
    };

    let [vocabulary, up, down, bias] = full_tensors.each_ref().map(|variable| variable.as_tensor().clone());
    let (head, down) = (Linear::new(vocabulary.clone(), None), Linear::new(down, Some(bias)));
    let expected = compute_gradients(vocabulary.embedding(&ids)?, &Linear::new(up, None), &down, &head)?;

    let shard_ranges = [(0, share(11, &comm)), (0, share(7, &comm)), (1, share(7, &comm)), (0, 0..5)];
    let narrow_to_shard = |index: usize, tensor: &Tensor| {
        tensor.narrow(shard_ranges[index].0, shard_ranges[index].1.start, shard_ranges[index].1.len())
    };
    let shards = [0, 1, 2, 3].map(|index| {
        Var::from_tensor(&narrow_to_shard(index, &full_tensors[index].detach()).unwrap()).unwrap()
    });
    let [vocabulary, up, down, bias] = shards.each_ref().map(|variable| variable.as_tensor().clone());
    let (vocabulary, down) =
        (Vocabulary::new(vocabulary, None, 11, &comm)?, RowParallel::new(down, Some(bias), &comm));
    let actual = compute_gradients(
        vocabulary.embed(&tokens)?,
        &ColumnParallel::new(up, None, &comm),
        &down,
        &vocabulary,
    )?;
    for index in 0..4 {
        assert_close(
            actual.get(&shards[index]).unwrap(),
            &narrow_to_shard(index, expected.get(&full_tensors[index]).unwrap())?,
            1e-5,
        )?;
    }
    Ok(())
}

fn run_mismatched_layers() -> Result<()> {
    let (comm, directory) = (ringleader::join()?, tempfile::tempdir()?);
    save_tensors(directory.path(), &[("first.weight", &[4, 6]), ("second.weight", &[4, 6])])?;
    let (rank, checkpoint) = (comm.rank(), open_checkpoint(directory.path())?);
    let create_group = |name| comm.group(name, 0..2).map(Option::unwrap);
    let run_layer = |layer: &RowParallel| anyhow::Ok(layer.forward(&layer.weight().ones_like()?));

    let layer = RowParallel::load(&checkpoint, "first", 1 + rank, &create_group("unit")?)?;
    assert_fails(run_layer(&layer)?, "layout");
    let layer = RowParallel::load(&checkpoint, ["first", "second"][rank], 1, &create_group("name")?)?;
    assert_fails(run_layer(&layer)?, "layout");
    let vocabulary = Vocabulary::load(&checkpoint, "first", &create_group("tokens")?)?;
    assert_fails(vocabulary.embed(&[[0, 3], [3, 0]][rank]), "layout");
    let vocabulary = Vocabulary::load(&checkpoint, "first", &create_group("rows")?)?;
    assert_fails(vocabulary.argmax(&make_seeded_tensor(0, &[[2, 3, 2], [3, 2, 2]][rank])?), "layout");

    // A forward pass that fails on rank 0 must not let rank 1's call match rank 0's next call.
    let row_layer = RowParallel::load(&checkpoint, "first", 1, &create_group("row")?)?;
    let vocabulary = Vocabulary::load(&checkpoint, "first", &create_group("head")?)?;
    for (layer, input_count) in [(&row_layer as &dyn Module, 3), (&vocabulary, 6)] {
        if rank == 0 {
            assert_fails(layer.forward(&make_seeded_tensor(0, &[1, 7])?), "shape mismatch");
        }
        assert_fails(layer.forward(&make_seeded_tensor(0, &[1, input_count])?), " #");
    }
    Ok(())
}

fn run_invalid_layers() -> Result<()> {
    let (comm, directory) = (ringleader::join()?, tempfile::tempdir()?);
    let shapes: [(_, &[_]); 5] = [
        ("long.weight", &[4, 4]),
        ("long.bias", &[5]),
        ("scaled.weight", &[4, 4]),
        ("scaled.weight_scale", &[1]),
        ("head.weight", &[4, 4]),
    ];
    save_tensors(directory.path(), &shapes)?;
    Tensor::ones((4, 4), DType::U8, &Device::Cpu)?
        .save_safetensors("integer.weight", directory.path().join("integer.safetensors"))?;
    let checkpoint = open_checkpoint(directory.path())?;
    for (layer, expected) in
        [("long", "has shape [5], expected [4]"), ("scaled", "quantized"), ("integer", "quantized")]
    {
        assert_fails(ColumnParallel::load_outputs(&checkpoint, layer, 0..2, &comm), expected);
        assert_fails(RowParallel::load(&checkpoint, layer, 1, &comm), expected);
    }

    let (weight, bias) = (make_seeded_tensor(0, &[2, 2])?, Some(make_seeded_tensor(0, &[1])?));
    let expected = "`bias` has shape [1], expected [2]";
    assert_fails(ColumnParallel::new(weight.clone(), bias.clone(), &comm).forward(&weight), expected);
    assert_fails(RowParallel::new(weight.clone(), bias, &comm).forward(&weight), expected);
    let layer = RowParallel::new(weight.clone(), None, &comm);
    assert_fails(layer.combine(&weight.narrow(1, 0, 1)?), "expected a last dimension of 2");

    let vocabulary = Vocabulary::load(&checkpoint, "head", &comm)?;
    for logits in [[f32::NAN, 9.0], [9.0, f32::NAN]] {
        let local_logits = Tensor::new(&[[1.0, 2.0], logits][comm.rank()], &Device::Cpu)?;
        assert_fails(vocabulary.argmax(&local_logits), "on rank 1 contains NaN");
    }
    Ok(())
}

fn io_errors_keep_their_cause_and_path() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("0.safetensors");
    std::fs::create_dir(&path)?;
    assert_fails(open_checkpoint(directory.path()), "Is a directory");
    std::fs::remove_dir(&path)?;

    Tensor::ones(4, DType::F32, &Device::Cpu)?.to_dtype(DType::F8E4M3)?.save_safetensors("weight", &path)?;
    let checkpoint = Checkpoint::open(&path, DType::F64, &Device::Cpu)?;
    assert_eq!(checkpoint.tensor("weight")?.to_vec1::<f64>()?, [1.0; 4]);
    std::fs::write(&path, "short")?;
    assert_fails(checkpoint.tensor("weight"), "0.safetensors");
    assert_fails(open_checkpoint(&path), "expected at least 8 bytes, got 5");
    Ok(())
}

fn get_bytes_read() -> Result<usize> {
    let counters = std::fs::read_to_string("/proc/thread-self/io")?;
    Ok(counters
        .lines()
        .find_map(|line| line.strip_prefix("rchar: "))
        .context("/proc/thread-self/io has no rchar line")?
        .parse()?)
}

fn run_partial_checkpoint_read() -> Result<()> {
    let (comm, directory) = (ringleader::join()?, tempfile::tempdir()?);
    save_tensors(directory.path(), &[("square.weight", &[500, 500])])?;
    let initial_bytes = get_bytes_read()?;
    let checkpoint = open_checkpoint(directory.path())?;
    ColumnParallel::load(&checkpoint, "square", 1, &comm)?;
    RowParallel::load(&checkpoint, "square", 1, &comm)?;
    let (read_bytes, shard_bytes) =
        (get_bytes_read()? - initial_bytes, 2 * share(500, &comm).len() * 500 * size_of::<f32>());
    assert!(
        (shard_bytes..shard_bytes + 1000).contains(&read_bytes),
        "read {read_bytes} bytes, expected about {shard_bytes}"
    );
    Ok(())
}

fn invalid_checkpoints_return_descriptive_errors() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [first, second] = ["0.safetensors", "1.safetensors"].map(|name| directory.path().join(name));
    assert_fails(open_checkpoint(directory.path()), "no .safetensors file");
    assert_fails(open_checkpoint(&first), "0.safetensors");
    save_tensors(directory.path(), &[("weight", &[4, 4])])?;
    assert_fails(open_checkpoint(&first)?.tensor("bias"), "no tensor bias");
    assert_fails(open_checkpoint(&first)?.slice("weight", 1, 2..5), "2..5 in dimension 1 is out of bounds");

    let bytes = std::fs::read(&first)?;
    for (content, expected_message) in [
        (&bytes[..], "weight is defined in multiple files"),
        (&bytes[..bytes.len() - 1], "63 bytes of data, but its header specifies 64"),
        (b"version https://git-lfs", "not a safetensors file"),
        (b"\x01\0\0\0\0\0\0\0{", "header is invalid"),
    ] {
        std::fs::write(&second, content)?;
        assert_fails(open_checkpoint(directory.path()), expected_message);
    }
    Ok(())
}
