//! The protocol core on a virtual clock. Every schedule follows from its seed, which a failure names.

mod garbage;
mod mesh;
mod pair;
mod rails;
mod sessions;
mod streams;
