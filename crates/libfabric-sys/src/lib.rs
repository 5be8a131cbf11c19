//! libfabric's C layouts, and a loader that finds the library at run time.
//!
//! The layouts are those of API 1.17, which later releases keep serving. Building needs neither headers nor libclang.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;
mod imports;
mod loader;
mod settings;
mod signals;

pub use bindings::*;
pub use loader::{API_VERSION, Library, LoadError};
