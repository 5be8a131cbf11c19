//! Makes things happen: polls queues, runs timers, and decides when a thread polls and when it sleeps.
//!
//! A [`Poller`] runs [`Task`]s: connections, and the control plane. It knows nothing of what they do. A manager starts with one
//! poller, and opens more when threads use their connections side by side. `policy.rs` has every rule for polling and sleeping.
#![forbid(unsafe_code)]

mod bursts;
mod lease;
mod policy;
mod poller;
mod pollers;
mod run_list;
#[cfg(test)]
mod slot_move_model;
mod slot_state;
#[cfg(test)]
mod slot_state_model;
mod spin_policy;
mod stand_in;
mod task;
mod task_slot;
mod timers;
mod waiting;
mod watchdog;
mod watcher;
mod yield_policy;

// `slot_state.rs` takes its atomics from here, so that its models can give it loom's.
use std::sync::atomic;

pub use bursts::{BurstNumber, Bursts};
pub use lease::TICK;
pub use policy::PollOutcome;
#[cfg(test)]
pub use policy::StandIn;
pub use poller::{Host, Poller, PollerSetup};
pub use pollers::{Affinity, Pollers};
pub use slot_state::{Causes, Wants};
pub use stand_in::stand_in;
pub use task::{Findings, PagePolicy, Report, Task, Turn, Urgency};
pub use task_slot::TaskSlot;
pub use timers::Timers;
#[cfg(feature = "blocking")]
pub use waiting::IS_BLOCKING;
pub use waiting::{Signal, yield_now};
