//! The Rust types that a buffer can hold.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use ringleader_shared::call::DType;

/// An element type that collectives support. There is one for each [`DType`].
pub trait Element: sealed::PlainData {
    /// The run-time identifier of this type.
    const DTYPE: DType;
}

mod sealed {
    /// A type without padding for which every bit pattern is valid. The exception is `bool`, whose outputs
    /// are normalized to 0 or 1 before a call returns.
    pub trait PlainData: Copy + bytemuck::Zeroable + Send + Sync + 'static {}
}

macro_rules! impl_elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::PlainData for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

impl_elements! {
    f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64, bool => Bool
}
