//! Node-API glue between the engine and `ts/`. The TypeScript checks arguments and keeps the promises; this only converts.

// napi-rs registers no exports in a test build, which leaves them unused there.
#![cfg_attr(test, allow(dead_code))]

mod boundary;
mod connections;
mod core;
mod hot;
mod info;
mod memory;
mod opening;
mod remote;
mod settings;
mod values;
