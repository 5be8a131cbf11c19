//! The control plane as threads share it. The first poller runs it as a task.

use std::sync::{Arc, Weak};

use super::context::{Context, Inbox, Subject};
use super::dial::SharedDials;
use super::state::Control;
use crate::connection::{ConnectionId, SharedConnection, Surroundings};
use crate::error::closed;
use crate::platform::Lock;
use crate::progress::{Causes, Report, Task, TaskSlot, Turn, Urgency};
use crate::{ManagerOptions, Result};

pub struct SharedControl {
    pub options: Arc<ManagerOptions>,
    pub(super) mesh_dials: SharedDials,
    /// `None` once the manager has stopped. This lock is taken before any other.
    control: Lock<Option<Control>>,
    inbox: Arc<Inbox>,
    around: Arc<Surroundings>,
}

impl SharedControl {
    pub fn new(options: ManagerOptions, around: Arc<Surroundings>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (poller, options) = (&around.pollers.first, Arc::new(options));
            let inbox = Inbox::new(TaskSlot::new(this.clone(), poller));
            around.network.queues().iter().for_each(|queue| queue.sockets.set_waker(&inbox.waker(Subject::Sockets)));
            let context = Context {
                now: poller.platform.now(),
                options: options.clone(),
                around: around.clone(),
                inbox: inbox.clone(),
            };
            Self {
                options,
                mesh_dials: SharedDials::default(),
                control: Lock::new(Some(Control::new(context))),
                inbox,
                around,
            }
        })
    }

    /// For calls that leave nothing to do. Other calls need [`Self::update`] or [`Self::update_and_wake`].
    pub fn with<T>(&self, call: impl FnOnce(&mut Control) -> T) -> Result<T> {
        self.with_signals(call).map(|(result, _)| result)
    }

    /// Returns also whether a listener's user has been told anything.
    fn with_signals<T>(&self, call: impl FnOnce(&mut Control) -> T) -> Result<(T, bool)> {
        let mut guard = self.control.lock();
        let control = guard.as_mut().ok_or_else(|| closed("the manager is closed"))?;
        control.context.now = self.around.pollers.first.platform.now();
        // A user may have heard of a close before the poller has brought that news here.
        for subject in self.inbox.take(|subject| matches!(subject, Subject::Connection(_))) {
            control.handle_news(subject);
        }
        let result = call(control);
        let listeners = &mut control.listeners;
        if let Some(board) = &self.around.board {
            board.set_listener_events(!listeners.with_events.is_empty());
            return Ok((result, false));
        }
        let with_events: Vec<_> = std::iter::from_fn(|| listeners.with_events.pop()).collect();
        let signals: Vec<_> =
            with_events.into_iter().filter_map(|id| Some(listeners.get(id)?.signal.clone())).collect();
        drop(guard);
        signals.iter().for_each(|signal| signal.raise());
        Ok((result, !signals.is_empty()))
    }

    /// For the user's thread, which is expected to poll soon.
    pub fn update<T>(&self, change: impl FnOnce(&mut Control) -> T) -> Result<T> {
        let (result, now) = self.with(|control| (change(control), control.context.now))?;
        self.inbox.slot.schedule(Causes::TOUCHED);
        self.around.pollers.first.follow_up(Urgency::Idle, now);
        Ok(result)
    }

    /// For a thread that will not poll. The background thread does so.
    pub fn update_and_wake<T>(&self, change: impl FnOnce(&mut Control) -> T) -> Result<T> {
        self.with(change).inspect(|_| self.inbox.slot.schedule_and_wake())
    }

    pub fn connection(&self, id: ConnectionId) -> Result<Arc<SharedConnection>> {
        self.with(|control| control.directory.connection(id).cloned())?
    }

    pub fn connections(&self) -> Vec<Arc<SharedConnection>> {
        self.with(|control| control.directory.connections().cloned().collect()).unwrap_or_default()
    }

    /// Closes every handshake and connection at once. Each later call fails.
    pub fn stop(&self) {
        let control = self.control.lock().take();
        self.around.board.iter().for_each(|board| board.set_listener_events(false));
        control
            .iter()
            .flat_map(|control| control.directory.connections())
            .for_each(|connection| connection.lock().abort());
    }
}

impl Task for SharedControl {
    fn run(&self, _: &Turn<'_>, causes: Causes) -> Report {
        let ran = self.with_signals(|control| {
            let subjects = self.inbox.take(|_| true);
            subjects.iter().for_each(|subject| control.handle_news(*subject));
            if causes.has(Causes::TIMEOUT) {
                control.handle_timeouts();
            }
            (control.next_timeout(), !subjects.is_empty())
        });
        let Ok(((deadline, has_traffic), has_notices)) = ran else { return Report::default() };
        let mut report = Report { deadline, ..Report::default() };
        (report.findings.has_traffic, report.findings.has_notices) = (has_traffic, has_notices);
        report
    }
}
