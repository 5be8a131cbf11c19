//! Calls and topics for Rust's tasks: the rules of `calls` and `topics`, run on connections.
#![forbid(unsafe_code)]

mod background;
mod burst_splitter;
mod call;
mod call_context;
mod carrier;
mod dialling;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzzing;
mod items;
mod layers;
mod link;
mod listening;
mod method;
mod pacer;
mod peer_table;
mod publisher;
mod request;
mod rpc_client;
mod rpc_server;
mod service;
mod subscriber;
#[cfg(test)]
mod traces;
mod waiting;

pub use call::{Call, Reply};
pub use call_context::CallContext;
pub use dialling::PeerEvent;
pub use items::{ItemSender, Items, RequestSender};
pub use layers::{Answer, IncomingCall, Next};
pub use method::{Method, MethodName};
pub use publisher::{PublishOptions, Publisher};
pub use request::Request;
pub use rpc_client::{ClientStats, RpcClient, ServerStatus};
pub use rpc_server::{CloseReport, RpcServer, ServeOptions, ServerStats};
pub use service::Service;
pub use subscriber::{SubscribeOptions, Subscriber, Subscription};
