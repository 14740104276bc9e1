//! Finding the blocks in what a capture returns.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use crate::Buffer;
use crate::pool::Claim;

/// A value that a capture can return: it knows which blocks it holds.
///
/// It is implemented for [`Buffer`], for the usual containers and tuples, and for `()`.
///
/// ```
/// use graphpool::{Buffer, Claims, Outputs};
///
/// struct Tensor {
///     storage: Buffer,
///     shape: Vec<usize>,
/// }
///
/// impl Outputs for Tensor {
///     fn claim(&self, claims: &mut Claims) {
///         self.storage.claim(claims);
///     }
/// }
/// ```
pub trait Outputs {
    /// Adds every block that `self` holds to `claims`. Adding one twice does no harm.
    fn claim(&self, claims: &mut Claims);
}

/// The blocks that a capture's outputs account for.
///
/// It is itself an [`Outputs`], which suits a capture that has only addresses to return:
/// `Claims::from_iter(addresses)`.
#[derive(Clone, Default)]
pub struct Claims {
    blocks: Vec<Claim>,
    /// The length and the address of each buffer, which may be a view of a part of its block.
    views: Vec<(usize, u64)>,
}

impl std::fmt::Debug for Claims {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Claims").field("len", &self.blocks.len()).finish()
    }
}

impl Claims {
    /// Claims the block that starts at `address`. The address 0 claims nothing.
    pub fn address(&mut self, address: u64) {
        self.blocks.extend(Claim::of_address(address));
    }

    pub(super) fn of(outputs: &(impl Outputs + ?Sized)) -> Vec<Claim> {
        let mut claims = Self::default();
        outputs.claim(&mut claims);
        claims.blocks
    }

    /// The length and the address of each buffer in `outputs`.
    pub(super) fn views_of(outputs: &impl Outputs) -> Vec<(usize, u64)> {
        let mut claims = Self::default();
        outputs.claim(&mut claims);
        claims.views
    }
}

impl FromIterator<u64> for Claims {
    fn from_iter<I: IntoIterator<Item = u64>>(addresses: I) -> Self {
        let mut claims = Self::default();
        for address in addresses {
            claims.address(address);
        }
        claims
    }
}

impl Outputs for Claims {
    fn claim(&self, claims: &mut Claims) {
        // The buffers behind these may have gone since.
        claims.blocks.extend(self.blocks.iter().map(Claim::by_address));
    }
}

impl Outputs for Buffer {
    fn claim(&self, claims: &mut Claims) {
        claims.blocks.extend(Claim::of_buffer(self));
        claims.views.push((self.len(), self.address()));
    }
}

impl Outputs for () {
    fn claim(&self, _: &mut Claims) {}
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: Outputs + ?Sized> Outputs for $pointer {
            fn claim(&self, claims: &mut Claims) {
                T::claim(self, claims);
            }
        }
    )*};
}
pointers!(&T, &mut T, Box<T>, Rc<T>, Arc<T>);

macro_rules! containers {
    ($([$($generics:tt)*] $container:ty => $items:ident),* $(,)?) => {$(
        impl<T: Outputs, $($generics)*> Outputs for $container {
            fn claim(&self, claims: &mut Claims) {
                for item in self.$items() {
                    item.claim(claims);
                }
            }
        }
    )*};
}
containers! {
    [] Option<T> => iter,
    [] [T] => iter,
    [const N: usize] [T; N] => iter,
    [] Vec<T> => iter,
    [] VecDeque<T> => iter,
    [K] BTreeMap<K, T> => values,
    [K, S] HashMap<K, T, S> => values,
}

macro_rules! tuples {
    ($(($($item:ident $index:tt),+))*) => {$(
        impl<$($item: Outputs),+> Outputs for ($($item,)+) {
            fn claim(&self, claims: &mut Claims) {
                $(self.$index.claim(claims);)+
            }
        }
    )*};
}
tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
