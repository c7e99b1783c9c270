//! The command line. Tests that also run on runc show that their expectations are runc's.

mod exec;
mod inspect;
mod lifecycle;
mod notify;
mod options;
mod setup;
mod signals;
mod stdio;
mod terminal;
mod throwaway;
mod transparency;
