//! The life of a container: its plan, its stored state, its audit lines and the backend that runs it.

pub mod audit;
pub mod backend;
pub mod container;
pub mod plan;
pub mod store;
