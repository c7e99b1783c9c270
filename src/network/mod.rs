//! All that Stockade does to a network namespace, on every backend.
//!
//! A [`Netlink`] stays with the namespace where it was opened, and a [`Layout`] read through one can be
//! repeated through another. Only `native::move_devices` touches the host's namespace. What a guest
//! takes from a namespace that outlives it is given back.

pub mod dns;
pub mod filter;
pub mod format;
pub mod gvisor;
pub mod hop;
mod layout;
pub mod native;
mod netlink;
mod nftables;
mod redirect;
pub mod resolvers;
mod routing;
pub mod taps;
