//! Converts elements to MPI datatypes whose reductions have Ringleader's semantics.

use std::convert::identity;
use std::ops::BitXor;

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use mpi::collective::SystemOperation;
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::traits::Equivalence;
use ringleader::{DType, Op, bf16, f16};

/// Converts a call's elements to and from an MPI datatype. Only the MPI-side buffer must be aligned.
pub struct ElementConversion {
    pub datatype: ffi::MPI_Datatype,
    /// The element size in the caller's buffer. `mpi_element_bytes` is the size of `datatype`.
    pub user_element_bytes: usize,
    pub mpi_element_bytes: usize,
    pub pack: Box<ConvertFn>,
    pub unpack: Box<ConvertFn>,
}

type ConvertFn = dyn Fn(&[u8], &mut [u8]);

impl ElementConversion {
    /// Returns the conversion for a collective that copies elements without reducing them.
    pub fn from_dtype(dtype: DType) -> Self {
        match dtype.size() {
            1 => Self::make_identity::<u8>(),
            2 => Self::make_identity::<u16>(),
            4 => Self::make_identity::<u32>(),
            _ => Self::make_identity::<u64>(),
        }
    }

    /// Returns the conversion for `op` over `world_size` ranks, or `None` if MPI's semantics differ.
    pub fn from_reduction(dtype: DType, op: Op, world_size: usize) -> Option<Self> {
        match op {
            Op::Min | Op::Max => Self::from_comparison(dtype),
            _ if dtype.is_float() => {
                Self::from_float_arithmetic(dtype, if op == Op::Mean { world_size } else { 1 })
            }
            // An integer mean needs a wider sum, which would overflow in MPI.
            Op::Mean => None,
            _ => Self::from_integer_arithmetic(dtype),
        }
    }

    /// Minimum and maximum use only signed datatypes, because several MPI releases compare unsigned ones as
    /// signed. Inverting the top bit maps an unsigned integer to a signed one and preserves the order.
    fn from_comparison(dtype: DType) -> Option<Self> {
        Some(match dtype {
            DType::I8 => Self::make_identity::<i8>(),
            DType::I16 => Self::make_identity::<i16>(),
            DType::I32 => Self::make_identity::<i32>(),
            DType::I64 => Self::make_identity::<i64>(),
            DType::U8 => Self::make_xor_conversion(i8::MIN),
            DType::U16 => Self::make_xor_conversion(i16::MIN),
            DType::U32 => Self::make_xor_conversion(i32::MIN),
            DType::U64 => Self::make_xor_conversion(i64::MIN),
            DType::Bool => Self::make_bool_conversion(),
            // MPI does not specify NaN propagation for minimum and maximum.
            _ => return None,
        })
    }

    /// The result is divided by `divisor`. NaN is canonicalized, because its sign and payload depend on the
    /// operand order, which differs between the ranks of an MPI all-reduce.
    fn from_float_arithmetic(dtype: DType, divisor: usize) -> Option<Self> {
        let finish_f32 = move |total: f32| if total.is_nan() { f32::NAN } else { total / divisor as f32 };
        let finish_f64 = move |total: f64| if total.is_nan() { f64::NAN } else { total / divisor as f64 };
        Some(match dtype {
            DType::F64 => Self::from_functions(identity, finish_f64),
            DType::F32 => Self::from_functions(identity, finish_f32),
            DType::F16 => Self::from_functions(f16::to_f32, move |total| f16::from_f32(finish_f32(total))),
            DType::Bf16 => Self::from_functions(bf16::to_f32, move |total| bf16::from_f32(finish_f32(total))),
            _ => return None,
        })
    }

    /// Signed overflow is undefined in C. Unsigned arithmetic wraps, and gives the same bit pattern.
    fn from_integer_arithmetic(dtype: DType) -> Option<Self> {
        Some(match dtype {
            // Some versions of Open MPI saturate sums of 8 and 16 bits, which must wrap.
            DType::I8 | DType::U8 => Self::from_functions(|value: u8| u32::from(value), |value| value as u8),
            DType::I16 | DType::U16 => {
                Self::from_functions(|value: u16| u32::from(value), |value| value as u16)
            }
            DType::I32 | DType::U32 => Self::make_identity::<u32>(),
            DType::I64 | DType::U64 => Self::make_identity::<u64>(),
            DType::Bool => Self::make_bool_conversion(),
            _ => return None,
        })
    }

    fn make_bool_conversion() -> Self {
        Self::from_functions(|value: u8| i32::from(value != 0), |value| u8::from(value != 0))
    }

    fn make_xor_conversion<T: Pod + Equivalence + BitXor<Output = T>>(mask: T) -> Self {
        Self::from_functions(move |value: T| value ^ mask, move |value| value ^ mask)
    }

    fn make_identity<T: Equivalence>() -> Self {
        let copy_bytes = |source: &[u8], destination: &mut [u8]| destination.copy_from_slice(source);
        Self {
            datatype: T::equivalent_datatype().as_raw(),
            user_element_bytes: size_of::<T>(),
            mpi_element_bytes: size_of::<T>(),
            pack: Box::new(copy_bytes),
            unpack: Box::new(copy_bytes),
        }
    }

    fn from_functions<UserElement: Pod, MpiElement: Pod + Equivalence>(
        pack: impl Fn(UserElement) -> MpiElement + 'static,
        unpack: impl Fn(MpiElement) -> UserElement + 'static,
    ) -> Self {
        Self {
            user_element_bytes: size_of::<UserElement>(),
            pack: Box::new(move |source, destination| {
                for (destination, source) in
                    cast_slice_mut(destination).iter_mut().zip(source.chunks_exact(size_of::<UserElement>()))
                {
                    *destination = pack(pod_read_unaligned(source));
                }
            }),
            unpack: Box::new(move |source, destination| {
                for (destination, &source) in
                    destination.chunks_exact_mut(size_of::<UserElement>()).zip(cast_slice(source))
                {
                    destination.copy_from_slice(bytes_of(&unpack(source)));
                }
            }),
            ..Self::make_identity::<MpiElement>()
        }
    }
}

/// Returns the MPI reduction for `op`. `Op::Mean` maps to a sum, which `ElementConversion::unpack` divides.
pub fn to_mpi_op(op: Op) -> ffi::MPI_Op {
    let operation = match op {
        Op::Sum | Op::Mean => SystemOperation::sum(),
        Op::Product => SystemOperation::product(),
        Op::Min => SystemOperation::min(),
        Op::Max => SystemOperation::max(),
        Op::And => SystemOperation::bitwise_and(),
        Op::Or => SystemOperation::bitwise_or(),
        Op::Xor => SystemOperation::bitwise_xor(),
    };
    operation.as_raw()
}
