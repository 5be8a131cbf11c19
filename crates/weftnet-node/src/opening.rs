//! Listening and dialling, which run as tasks on the background thread, and listeners' news.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use weftnet::internals::{Admission, Engine, ListenerEvent, MemberId, dialling};

use crate::core::{Core, Waker};
use crate::settings::{ConnectionSettings, DialSettings};
use crate::values::{Address, AddressLike, Failure, OrThrow, addresses, id};

/// How a task ended. Every task has one, unless it is cancelled in time.
#[napi(object)]
#[derive(Default)]
pub struct Outcome {
    pub ticket: u32,
    pub failure: Option<Failure>,
    pub id: f64,
    pub addresses: Vec<Address>,
    pub member: Option<String>,
}

pub struct Tasks {
    running: Mutex<HashMap<u32, AbortHandle>>,
    outcomes: Mutex<Vec<Outcome>>,
    has_outcomes: AtomicBool,
    waker: Arc<Waker>,
}

impl Tasks {
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { running: Mutex::default(), outcomes: Mutex::default(), has_outcomes: false.into(), waker }
    }

    pub fn has_outcomes(&self) -> bool {
        self.has_outcomes.load(Ordering::SeqCst)
    }
}

pub fn member_name(member: MemberId) -> String {
    format!("{:032x}", u128::from_be_bytes(member))
}

/// One of: a caller to admit, a connection, a failed handshake, or the end.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct News {
    pub caller: Option<Caller>,
    pub connection: Option<f64>,
    pub rejection: Option<Failure>,
}

#[napi(object, object_from_js = false)]
pub struct Caller {
    pub ticket: f64,
    pub remote_address: Address,
    pub metadata: Buffer,
}

#[napi(object)]
pub struct ListenSettings {
    pub max_connections: Option<f64>,
    pub asks_to_admit: bool,
    pub is_mesh: bool,
}

#[napi]
impl Core {
    fn start(&self, ticket: u32, task: impl Future<Output = weftnet::Result<Outcome>> + Send + 'static) {
        let tasks = self.tasks.clone();
        let report = async move {
            let outcome =
                task.await.unwrap_or_else(|error| Outcome { failure: Some(error.into()), ..Outcome::default() });
            tasks.outcomes.lock().push(Outcome { ticket, ..outcome });
            tasks.has_outcomes.store(true, Ordering::SeqCst);
            tasks.waker.call();
        };
        self.tasks.running.lock().insert(ticket, self.runtime.tasks.spawn(report).abort_handle());
    }

    #[napi(catch_unwind)]
    pub fn listen(
        &self,
        env: Env,
        ticket: u32,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] at: Vec<AddressLike>,
        connection: ConnectionSettings,
        settings: ListenSettings,
    ) -> Result<()> {
        let (driver, at, options) = (self.runtime.driver.clone(), addresses(at).or_throw(&env)?, connection.into());
        let max_connections = settings.max_connections.map_or(usize::MAX, |most| most as usize);
        let admission = Admission { max_connections, asks_host: settings.asks_to_admit };
        self.start(ticket, async move {
            let opened = dialling::listen(&driver, at, options, admission, settings.is_mesh).await?;
            let addresses = opened.addresses.iter().map(Address::from).collect();
            Ok(Outcome {
                id: opened.id.0 as f64,
                addresses,
                member: opened.member.map(member_name),
                ..Outcome::default()
            })
        });
        Ok(())
    }

    /// With a mesh's listener, the outcome has a member in place of a connection.
    #[napi(catch_unwind)]
    pub fn connect(
        &self,
        env: Env,
        ticket: u32,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] to: Vec<AddressLike>,
        connection: ConnectionSettings,
        settings: DialSettings,
        mesh: Option<f64>,
    ) -> Result<()> {
        let (driver, to, options) =
            (self.runtime.driver.clone(), addresses(to).or_throw(&env)?, settings.and(connection));
        self.start(ticket, async move {
            Ok(match mesh {
                Some(mesh) => Outcome {
                    member: Some(member_name(dialling::reach_member(&driver, to, options, id(mesh)).await?)),
                    ..Outcome::default()
                },
                None => Outcome { id: dialling::connect(&driver, to, options).await?.0 as f64, ..Outcome::default() },
            })
        });
        Ok(())
    }

    #[napi(catch_unwind)]
    pub fn cancel(&self, ticket: u32) {
        if let Some(task) = self.tasks.running.lock().remove(&ticket) {
            task.abort();
        }
    }

    #[napi(catch_unwind)]
    pub fn take_outcomes(&self) -> Vec<Outcome> {
        self.tasks.has_outcomes.store(false, Ordering::SeqCst);
        let outcomes = std::mem::take(&mut *self.tasks.outcomes.lock());
        outcomes.iter().for_each(|outcome| self.cancel(outcome.ticket));
        outcomes
    }

    #[napi(catch_unwind)]
    pub fn take_noticed_listeners(&self) -> Vec<f64> {
        let take_all = |engine: &mut Engine| {
            std::iter::from_fn(|| engine.take_listener_with_events()).map(|id| id.0 as f64).collect()
        };
        self.inspect(take_all).unwrap_or_default()
    }

    #[napi(catch_unwind)]
    pub fn next_news(&self, listener: f64) -> Option<News> {
        Some(match self.inspect(|engine| engine.next_listener_event(id(listener))).ok()?? {
            ListenerEvent::Caller { link: ticket, remote, metadata } => {
                let caller =
                    Caller { ticket: ticket.0 as f64, remote_address: (&remote).into(), metadata: metadata.into() };
                News { caller: Some(caller), ..News::default() }
            }
            ListenerEvent::Connection(id) => News { connection: Some(id.0 as f64), ..News::default() },
            ListenerEvent::Rejected(error) => News { rejection: Some(error.into()), ..News::default() },
            ListenerEvent::Closed => News::default(),
        })
    }

    #[napi(catch_unwind)]
    pub fn decide(&self, ticket: f64, is_admitted: bool) {
        self.change(|engine| engine.decide(id(ticket), is_admitted)).ok();
    }

    #[napi(catch_unwind)]
    pub fn set_backlog(&self, listener: f64, connections: u32) {
        self.inspect(|engine| engine.set_host_backlog(id(listener), connections as usize)).ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_listening(&self, listener: f64) {
        self.change(|engine| engine.stop_listening(id(listener))).ok();
    }

    #[napi(catch_unwind)]
    pub fn release_listener(&self, listener: f64) {
        self.change(|engine| engine.release_listener(id(listener))).ok();
    }
}
