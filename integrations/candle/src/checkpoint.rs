//! Reads tensors, or slices of them, from safetensors files.

use std::collections::HashMap;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::storage::convert_dtype;

/// The maximum header size that the safetensors format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The names, relative to a layer, of the scale tensors of quantized checkpoints.
const SCALE_SUFFIXES: [&str; 2] = ["weight_scale", "weight_scale_inv"];

/// A model's weights on disk. Files are not memory-mapped, and only the requested byte ranges are read.
pub struct Checkpoint {
    files: Vec<(PathBuf, File)>,
    entries: HashMap<String, TensorEntry>,
    dtype: DType,
    device: Device,
}

struct TensorEntry {
    file_index: usize,
    /// The file offset of the tensor's first byte.
    file_offset: u64,
    info: TensorInfo,
}

impl Checkpoint {
    /// Opens the safetensors file `path`, or all safetensors files in the directory `path`. Tensors are
    /// converted to `dtype` and loaded onto `device`.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let mut checkpoint =
            Self { files: Vec::new(), entries: HashMap::new(), dtype, device: device.clone() };
        for path in list_checkpoint_files(path.as_ref()).map_err(|error| error.with_path(&path))? {
            checkpoint.add_file(&path).map_err(|error| error.with_path(&path))?;
        }
        Ok(checkpoint)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        // Opening a FIFO would block until it has a writer.
        if path.metadata()?.file_type().is_fifo() {
            bail!("the path is a FIFO, expected a regular file")
        }
        let file = File::open(path)?;
        let (file_bytes, mut length_prefix) = (file.metadata()?.len(), [0; 8]);
        let header_bytes = match file.read_exact_at(&mut length_prefix, 0) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("not a safetensors file: expected at least 8 bytes, got {file_bytes}")
            }
            result => result.map(|()| u64::from_le_bytes(length_prefix))?,
        };
        if header_bytes > MAX_HEADER_BYTES || 8 + header_bytes > file_bytes {
            bail!(
                "not a safetensors file: expected a header length that fits in its {file_bytes} bytes and is at most {MAX_HEADER_BYTES}"
            )
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| Error::msg(format!("the safetensors header is invalid: {error}")))?;
        let data_offset = 8 + header_bytes;
        if metadata.data_len() as u64 != file_bytes - data_offset {
            bail!(
                "the file has {} bytes of data, but its header specifies {}",
                file_bytes - data_offset,
                metadata.data_len()
            )
        }
        for (name, info) in metadata.tensors() {
            let entry = TensorEntry {
                file_index: self.files.len(),
                file_offset: data_offset + info.data_offsets.0 as u64,
                info: info.clone(),
            };
            if self.entries.insert(name.clone(), entry).is_some() {
                bail!("tensor {name} is defined in multiple files; open only one of them")
            }
        }
        self.files.push((path.into(), file));
        Ok(())
    }

    /// Returns whether the checkpoint has a tensor called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Returns the full shape of the tensor `name`.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.get_entry(name)?.info.shape)
    }

    /// Reads the entire tensor `name`.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let entry = self.get_entry(name)?;
        let (start, end) = entry.info.data_offsets;
        self.read_byte_ranges(entry, &entry.info.shape, std::iter::once(0..end - start))
    }

    /// Reads the slice of the tensor `name` whose indices along `dim` are in `range`.
    pub fn slice(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let entry = self.get_entry(name)?;
        let full_shape = &entry.info.shape;
        if range.start > range.end || full_shape.get(dim).is_none_or(|&size| range.end > size) {
            bail!(
                "range {range:?} in dimension {dim} is out of bounds for {name}, whose shape is {full_shape:?}"
            )
        }
        if !entry.info.dtype.bitsize().is_multiple_of(8) {
            bail!("cannot slice {name}: its dtype {:?} is not byte-aligned", entry.info.dtype)
        }
        let stride_bytes = full_shape[dim + 1..].iter().product::<usize>() * entry.info.dtype.bitsize() / 8;
        let get_byte_range = |outer_index| {
            (outer_index * full_shape[dim] + range.start) * stride_bytes
                ..(outer_index * full_shape[dim] + range.end) * stride_bytes
        };
        let shape = [&full_shape[..dim], &[range.len()], &full_shape[dim + 1..]].concat();
        self.read_byte_ranges(entry, &shape, (0..full_shape[..dim].iter().product()).map(get_byte_range))
    }

    /// Returns the `(rows, columns)` of `{layer}.weight`, which must be an unquantized matrix. `{layer}.bias`,
    /// if it exists, must have one element per row.
    pub(crate) fn get_layer_shape(&self, layer: &str) -> Result<(usize, usize)> {
        let weight = &self.get_entry(&format!("{layer}.weight"))?.info;
        let &[rows, columns] = &weight.shape[..] else {
            bail!("{layer}.weight has shape {:?}, expected a 2-dimensional matrix", weight.shape)
        };
        let has_scale = SCALE_SUFFIXES.iter().any(|suffix| self.contains(&format!("{layer}.{suffix}")));
        if has_scale || (DType::try_from(weight.dtype)?.is_int() && self.dtype.is_float()) {
            bail!(
                "{layer}.weight is quantized as {:?}, expected unscaled floating-point weights",
                weight.dtype
            )
        }
        match self.entries.get(&format!("{layer}.bias")) {
            Some(bias) if bias.info.shape != [rows] => {
                bail!("{layer}.bias has shape {:?}, expected [{rows}]", bias.info.shape)
            }
            _ => Ok((rows, columns)),
        }
    }

    fn get_entry(&self, name: &str) -> Result<&TensorEntry> {
        self.entries.get(name).ok_or_else(|| Error::msg(format!("the checkpoint has no tensor {name}")))
    }

    /// Builds a tensor of `shape` by concatenating `byte_ranges`, which are relative to the start of `entry`.
    fn read_byte_ranges(
        &self,
        entry: &TensorEntry,
        shape: &[usize],
        byte_ranges: impl Iterator<Item = Range<usize>>,
    ) -> Result<Tensor> {
        let ((path, file), mut bytes) = (&self.files[entry.file_index], Vec::new());
        // The other dimensions of an empty tensor, and so its number of ranges, are not bounded by the file size.
        for byte_range in byte_ranges.take_while(|byte_range| !byte_range.is_empty()) {
            let offset = bytes.len();
            bytes.resize(offset + byte_range.len(), 0);
            file.read_exact_at(&mut bytes[offset..], entry.file_offset + byte_range.start as u64)
                .map_err(|error| Error::from(error).with_path(path))?;
        }
        let tensor = Tensor::from_raw_buffer(&bytes, entry.info.dtype.try_into()?, shape, &self.device)?;
        convert_dtype(&tensor, self.dtype)
    }
}

fn list_checkpoint_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    if files.is_empty() { bail!("the directory has no .safetensors file") } else { Ok(files) }
}
