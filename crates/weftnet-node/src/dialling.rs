//! Connecting to listeners, and to mesh members.

use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{connect, look_up, reach_member};

use crate::listeners::Control;
use crate::settings::{ConnectionSettings, DialSettings};
use crate::tasks::Outcome;
use crate::values::{AddressLike, OrThrow, addresses, id, member_name};

#[napi]
pub const DIAL_TIMEOUT_MS: u32 = weftnet::internals::DIAL_TIMEOUT.as_millis() as u32;

#[napi]
impl Control {
    /// With a mesh's listener, the outcome has a member in place of a connection.
    #[napi(catch_unwind)]
    pub fn connect(
        &self,
        env: Env,
        task: u32,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] to: Vec<AddressLike>,
        connection: ConnectionSettings,
        settings: DialSettings,
        mesh: Option<f64>,
    ) -> Result<()> {
        let control = self.0.engine.control.clone();
        let (to, options) = (addresses(to).or_throw(&env)?, settings.into_options(connection.into()));
        self.0.tasks.spawn(task, async move {
            let mut outcome = Outcome::default();
            match mesh {
                Some(mesh) => outcome.member = Some(member_name(reach_member(&control, id(mesh), to, options).await?)),
                None => outcome.id = Some(connect(&control, to, options).await?.0 as f64),
            }
            Ok(outcome)
        });
        Ok(())
    }

    /// The outcome has the IP addresses of the name as its `hosts`.
    #[napi(catch_unwind)]
    pub fn look_up(&self, env: Env, task: u32, host: String, port: u16, settings: DialSettings) -> Result<()> {
        let name = weftnet::Address::new(&host, port, None).or_throw(&env)?;
        let found = look_up(name, settings.into_options(Default::default()));
        self.0.tasks.spawn(task, async { Ok(Outcome { hosts: Some(found.await?), ..Outcome::default() }) });
        Ok(())
    }

    /// The member that an earlier `connect` found there, while it is connected.
    #[napi(catch_unwind)]
    pub fn member_at(
        &self,
        env: Env,
        mesh: f64,
        #[napi(ts_arg_type = "Array<string | AddressParts>")] at: Vec<AddressLike>,
    ) -> Result<Option<String>> {
        let at = addresses(at).or_throw(&env)?;
        let member = self.0.engine.control.with(|control| control.listeners.mesh(id(mesh)).ok()?.member_at(&at));
        Ok(member.ok().flatten().map(member_name))
    }
}
