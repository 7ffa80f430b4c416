//! A digest of the serde types in a value, which bincode does not encode.
//!
//! Each scalar adds a hash of its type and of its path of field names and tuple indices. The sum does not depend
//! on the order of a collection, which differs between processes for a `HashMap`. The names of structs with fields
//! are left out, so that two programs can declare the same state.

use serde::de::value::Error;
use serde::ser::{self, Serialize, Serializer};

pub fn compute_type_digest(value: &impl Serialize) -> Result<u64, Error> {
    value.serialize(Node { path_hash: 0, field_count: 0, digest: 0 })
}

/// Serializes one value to its digest.
struct Node {
    path_hash: u64,
    field_count: u64,
    digest: u64,
}

#[inline]
fn mix_hash(hash: u64, value: u64) -> u64 {
    (hash ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[inline]
fn hash_name(name: &str) -> u64 {
    name.bytes().map(u64::from).fold(0, mix_hash)
}

impl Node {
    #[inline]
    fn make_child(&self, key: u64) -> Self {
        Self { path_hash: mix_hash(self.path_hash, key), field_count: 0, digest: 0 }
    }

    fn add_child(&mut self, key: u64, value: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.digest = self.digest.wrapping_add(value.serialize(self.make_child(key))?);
        self.field_count += 1;
        Ok(())
    }
}

macro_rules! define_scalars {
    ($($method:ident($($type:ty),*);)*) => {$(
        #[inline]
        fn $method(self, $(_: $type),*) -> Result<u64, Error> {
            Ok(mix_hash(self.path_hash, hash_name(stringify!($method))))
        }
    )*};
}

macro_rules! define_collections {
    ($($method:ident($($type:ty),*) -> $associated_type:ident;)*) => {$(
        type $associated_type = Self;

        fn $method(self, $(_: $type),*) -> Result<Self, Error> {
            Ok(self.make_child(hash_name(stringify!($method))))
        }
    )*};
}

impl Serializer for Node {
    type Ok = u64;
    type Error = Error;

    define_scalars! {
        serialize_bool(bool); serialize_char(char); serialize_f32(f32); serialize_f64(f64);
        serialize_i8(i8); serialize_i16(i16); serialize_i32(i32); serialize_i64(i64); serialize_i128(i128);
        serialize_u8(u8); serialize_u16(u16); serialize_u32(u32); serialize_u64(u64); serialize_u128(u128);
        serialize_str(&str); serialize_bytes(&[u8]); serialize_none(); serialize_unit();
        serialize_unit_struct(&'static str);
    }

    define_collections! {
        serialize_seq(Option<usize>) -> SerializeSeq;
        serialize_map(Option<usize>) -> SerializeMap;
        serialize_tuple(usize) -> SerializeTuple;
        serialize_tuple_struct(&'static str, usize) -> SerializeTupleStruct;
        serialize_struct(&'static str, usize) -> SerializeStruct;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> SerializeTupleVariant;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> SerializeStructVariant;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<u64, Error> {
        value.serialize(self.make_child(hash_name("some")))
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<u64, Error> {
        self.make_child(hash_name(variant)).serialize_unit()
    }

    /// The name distinguishes element types such as `f16` and `bf16`, which both wrap a `u16`.
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<u64, Error> {
        value.serialize(self.make_child(hash_name(name)))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<u64, Error> {
        value.serialize(self.make_child(hash_name(variant)))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Implements each trait's methods as `add_child` with the given key.
macro_rules! implement_collections {
    ($node:ident; $($trait:ident { $($method:ident($($name:ident)?) => $key:expr;)+ })*) => {$(
        impl ser::$trait for Node {
            type Ok = u64;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<(), Error> {
                let $node = self;
                $node.add_child($key, value)
            })+

            fn end(self) -> Result<u64, Error> {
                Ok(mix_hash(self.path_hash, self.digest))
            }
        }
    )*};
}

implement_collections! {
    node;
    SerializeSeq { serialize_element() => 0; }
    SerializeMap { serialize_key() => 0; serialize_value() => 1; }
    SerializeTuple { serialize_element() => node.field_count; }
    SerializeTupleStruct { serialize_field() => node.field_count; }
    SerializeTupleVariant { serialize_field() => node.field_count; }
    SerializeStruct { serialize_field(name) => mix_hash(node.field_count, hash_name(name)); }
    SerializeStructVariant { serialize_field(name) => mix_hash(node.field_count, hash_name(name)); }
}
