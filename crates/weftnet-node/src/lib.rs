//! Node-API glue between the engine and `ts/`. The TypeScript checks arguments and keeps the promises; this only converts.

// napi-rs registers no exports in a test build, which leaves them unused there.
#![cfg_attr(test, allow(dead_code))]

mod boundary;
mod connections;
mod core;
mod dialling;
mod event_loop;
mod fast_calls;
mod fast_function;
mod info;
mod layout;
mod listeners;
mod manager;
mod memory;
mod option_names;
mod remote;
mod settings;
mod stall;
mod streams;
mod tasks;
mod values;
mod waker;
