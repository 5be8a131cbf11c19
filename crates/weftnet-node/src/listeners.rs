//! Listeners, and their events.

use std::sync::Arc;

use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{self, CallerLimits};

use crate::manager::Manager;
use crate::settings::{ConnectionSettings, TlsSettings};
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
    pub handshake: f64,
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

/// The calls that listen and dial.
#[napi]
pub struct Control(pub(crate) Arc<Manager>);

#[napi]
impl Control {
    #[napi(catch_unwind)]
    pub fn listen(
        &self,
        env: Env,
        task: u32,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] at: Vec<AddressLike>,
        connection: ConnectionSettings,
        settings: ListenSettings,
    ) -> Result<()> {
        let (control, at, options) = (self.0.engine.control.clone(), addresses(at).or_throw(&env)?, connection.into());
        let max_connections = settings.max_connections.map_or(usize::MAX, |most| most as usize);
        let limits = CallerLimits { max_connections, asks_host: settings.asks_to_admit };
        self.0.tasks.spawn(task, async move {
            let opened = internals::listen(&control, at, options, limits, settings.is_mesh).await?;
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
    pub fn renew_certificates(&self, env: Env, listener: f64, parts: TlsSettings) -> Result<()> {
        internals::renew_certificates(&self.0.engine.control, id(listener), parts.into()).or_throw(&env)
    }

    #[napi(catch_unwind)]
    pub fn take_listeners_with_events(&self) -> Vec<f64> {
        let take_all = |control: &mut internals::Control| {
            std::iter::from_fn(|| control.listeners.with_events.pop()).map(|id| id.0 as f64).collect()
        };
        self.0.engine.control.with(take_all).unwrap_or_default()
    }

    #[napi(catch_unwind)]
    pub fn next_listener_event(&self, listener: f64) -> Option<ListenerEvent> {
        Some(match self.0.engine.control.with(|control| control.listeners.next_event(id(listener))).ok()?? {
            internals::ListenerEvent::Caller { handshake, remote, metadata, certificate } => {
                let caller = Caller {
                    handshake: handshake.0 as f64,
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
    pub fn decide(&self, handshake: f64, is_admitted: bool) {
        self.0.engine.control.update(|control| control.decide(id(handshake), is_admitted)).ok();
    }

    #[napi(catch_unwind)]
    pub fn set_backlog(&self, listener: f64, connections: u32) {
        self.0
            .engine
            .control
            .with(|control| control.listeners.set_host_backlog(id(listener), connections as usize))
            .ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_listening(&self, listener: f64) {
        self.0.engine.control.update(|control| control.stop_listening(id(listener))).ok();
    }

    #[napi(catch_unwind)]
    pub fn drain_listener(&self, listener: f64) {
        self.0.engine.control.update(|control| control.drain_listener(id(listener))).ok();
    }

    #[napi(catch_unwind)]
    pub fn release_listener(&self, listener: f64) {
        self.0.engine.control.update(|control| control.release_listener(id(listener))).ok();
    }
}
