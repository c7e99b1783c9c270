//! Commands that outlive their callers, and their output.
