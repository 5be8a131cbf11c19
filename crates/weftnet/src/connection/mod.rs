//! One connection: joins a protocol session, or a raw link, to its links and to memory.
//!
//! A [`SharedConnection`] is what threads hold. It has the connection's own lock, its signal and its slot with a poller. Behind the
//! lock is the [`Connection`], a plain state machine: calls change it, `advance` does the work that follows, and `take_notices` says
//! what its user is to be told.
#![forbid(unsafe_code)]

mod framed;
mod io;
mod joining;
mod notice_board;
mod placement;
mod progress;
mod rail_history;
mod rail_link;
mod rail_set;
mod raw;
mod receiving;
mod remote;
mod remote_memory;
mod reporting;
mod sealing;
mod send;
mod sending;
mod shared;
mod shared_pool;
mod shared_sending;
mod stall;
mod state;
mod stats;
mod status;
mod streams;
mod trimming;
mod turn;

pub use io::{ConnectionId, Io};
pub use joining::{Join, Joining};
pub use notice_board::NoticeBoard;
pub use rail_history::RailChange;
pub use rail_link::{RailBuffers, RailLink};
pub use raw::RawCarrier;
pub use remote::{Local, Ranges, Staged, Token, TransferRange};
pub use remote_memory::RemoteMemory;
pub use sealing::{Sealing, sealed_capabilities};
pub use send::{Outgoing, Overflow, PageCursor, SendBuffers};
pub use shared::{SharedConnection, Surroundings};
pub use shared_pool::SharedSendPool;
pub use shared_sending::Quickly;
pub use stall::{StallSubject, StallWatch};
pub use state::{Carrier, Connection};
pub use stats::{ConnectionStats, RailStats, WaitingFor};
pub use status::{Description, Notices, Status};
pub use streams::{StreamMessage, Streams};
