//! All that Stockade does to a network namespace, on every backend.
//!
//! A [`Netlink`] stays with the namespace where it was opened, and a [`Layout`] read through one can be
//! repeated through another. Only `native::move_devices` touches the host's namespace. A namespace
//! that outlives its containers is left as it was found.

pub mod dns;
pub mod earlier;
pub mod filter;
pub mod format;
pub mod hop;
mod layout;
pub mod local;
pub mod native;
mod netlink;
mod nftables;
pub mod node;
mod redirect;
pub mod resolvers;
mod routing;
pub mod taps;
