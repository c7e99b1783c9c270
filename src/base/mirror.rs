//! Joins a type of a stored format to the internal type that it stands for.
//!
//! A change to the internal type then fails to compile here, rather than changing the format.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

pub trait Mirror<T> {
    fn of(inner: &T) -> Self;
    fn back(self) -> T;
}

/// Declares a format's struct, whose fields mirror those of the same name.
///
/// `[then name: Type]` after a field declares one that only the format has. `of` gives that its default.
#[macro_export]
macro_rules! mirror {
    ($($(#[$outer:meta])* $name:ident for $inner:path {
        $($(#[$meta:meta])* $field:ident: $type:ty $([then $extra:ident: $extra_type:ty])?),+ $(,)?
    })+) => {$(
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        $(#[$outer])*
        pub struct $name { $($(#[$meta])* pub $field: $type $(, pub $extra: $extra_type)?),+ }

        impl Mirror<$inner> for $name {
            fn of(inner: &$inner) -> Self {
                Self { $($field: Mirror::of(&inner.$field) $(, $extra: Default::default())?),+ }
            }
            fn back(self) -> $inner {
                $inner { $($field: self.$field.back()),+ }
            }
        }
    )+};
}

#[macro_export]
macro_rules! as_they_are {
    ($($type:ty),+) => {$(
        impl $crate::mirror::Mirror<Self> for $type {
            fn of(inner: &Self) -> Self { inner.clone() }
            fn back(self) -> Self { self }
        }
    )+};
}
as_they_are! { bool, u8, u16, u32, i32, u64, usize, f64, String, PathBuf, OsString, (u32, u32) }
pub use {as_they_are, mirror};

impl<K: Clone, V: Clone> Mirror<Self> for BTreeMap<K, V> {
    fn of(inner: &Self) -> Self {
        inner.clone()
    }
    fn back(self) -> Self {
        self
    }
}

impl<T, M: Mirror<T>> Mirror<Option<T>> for Option<M> {
    fn of(inner: &Option<T>) -> Self {
        inner.as_ref().map(M::of)
    }
    fn back(self) -> Option<T> {
        self.map(M::back)
    }
}

impl<T, M: Mirror<T>> Mirror<Vec<T>> for Vec<M> {
    fn of(inner: &Vec<T>) -> Self {
        inner.iter().map(M::of).collect()
    }
    fn back(self) -> Vec<T> {
        self.into_iter().map(M::back).collect()
    }
}
