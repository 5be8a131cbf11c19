//! Takes links through their handshakes: the proofs, any move to a faster transport, and the hellos.

mod link_handshake;
mod link_move;
mod pages;
mod settings;
mod table;

pub use link_handshake::{Agreed, HandshakeProgress, LinkHandshake, Opening};
pub use settings::LinkSettings;
pub use table::{HANDSHAKE_TIME, HandshakeId, Handshakes, Pending};
