//! Listeners, and their events.

use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{self, Admission, Engine};

use crate::core::Core;
use crate::settings::ConnectionSettings;
use crate::tasks::Outcome;
use crate::values::{Address, AddressLike, Failure, OrThrow, addresses, id, member_name};

/// One of: a caller to admit, a connection, a failed handshake, or the end.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct ListenerEvent {
    pub caller: Option<Caller>,
    pub connection: Option<f64>,
    pub rejection: Option<Failure>,
}

#[napi(object, object_from_js = false)]
pub struct Caller {
    pub link: f64,
    pub remote_address: Address,
    pub metadata: Buffer,
    pub certificate: Option<Buffer>,
}

#[napi(object)]
pub struct ListenSettings {
    pub max_connections: Option<f64>,
    pub asks_to_admit: bool,
    pub is_mesh: bool,
}

#[napi]
impl Core {
    #[napi(catch_unwind)]
    pub fn listen(
        &self,
        env: Env,
        task: u32,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] at: Vec<AddressLike>,
        connection: ConnectionSettings,
        settings: ListenSettings,
    ) -> Result<()> {
        let (driver, at, options) = (self.background.driver.clone(), addresses(at).or_throw(&env)?, connection.into());
        let max_connections = settings.max_connections.map_or(usize::MAX, |most| most as usize);
        let admission = Admission { max_connections, asks_host: settings.asks_to_admit };
        self.spawn(task, async move {
            let opened = driver.listen(at, options, admission, settings.is_mesh).await?;
            let addresses = opened.addresses.iter().map(Address::from).collect();
            Ok(Outcome {
                id: Some(opened.id.0 as f64),
                addresses,
                member: opened.member.map(member_name),
                ..Outcome::default()
            })
        });
        Ok(())
    }

    #[napi(catch_unwind)]
    pub fn take_listeners_with_events(&self) -> Vec<f64> {
        let take_all = |engine: &mut Engine| {
            std::iter::from_fn(|| engine.take_listener_with_events()).map(|id| id.0 as f64).collect()
        };
        self.lock_engine(take_all).unwrap_or_default()
    }

    #[napi(catch_unwind)]
    pub fn next_listener_event(&self, listener: f64) -> Option<ListenerEvent> {
        Some(match self.lock_engine(|engine| engine.next_listener_event(id(listener))).ok()?? {
            internals::ListenerEvent::Caller { link, remote, metadata, certificate } => {
                let caller = Caller {
                    link: link.0 as f64,
                    remote_address: (&remote).into(),
                    metadata: metadata.into(),
                    certificate: certificate.map(Into::into),
                };
                ListenerEvent { caller: Some(caller), ..ListenerEvent::default() }
            }
            internals::ListenerEvent::Connection(id) => {
                ListenerEvent { connection: Some(id.0 as f64), ..ListenerEvent::default() }
            }
            internals::ListenerEvent::Rejected(error) => {
                ListenerEvent { rejection: Some(error.into()), ..ListenerEvent::default() }
            }
            internals::ListenerEvent::Closed => ListenerEvent::default(),
        })
    }

    #[napi(catch_unwind)]
    pub fn decide(&self, link: f64, is_admitted: bool) {
        self.update_engine(|engine| engine.decide(id(link), is_admitted)).ok();
    }

    #[napi(catch_unwind)]
    pub fn set_backlog(&self, listener: f64, connections: u32) {
        self.lock_engine(|engine| engine.set_host_backlog(id(listener), connections as usize)).ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_listening(&self, listener: f64) {
        self.update_engine(|engine| engine.stop_listening(id(listener))).ok();
    }

    #[napi(catch_unwind)]
    pub fn drain_listener(&self, listener: f64) {
        self.update_engine(|engine| engine.drain_listener(id(listener))).ok();
    }

    #[napi(catch_unwind)]
    pub fn release_listener(&self, listener: f64) {
        self.update_engine(|engine| engine.release_listener(id(listener))).ok();
    }
}
