//! Node-API glue between the engine and `ts/`. The TypeScript checks arguments and keeps the promises; this only converts.

mod boundary;
mod connections;
mod core;
mod hot;
mod memory;
mod opening;
mod values;
