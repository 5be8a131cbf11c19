//! This end's side of a link: what it says in its hello, and what it receives into.

use std::sync::Arc;

use crate::link::Capabilities;
use crate::memory::{Buffers, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{CONTROL_PAGE, Hello, MAX_CREDITS, Member, PAGE_OVERHEAD, Secret};
use crate::tls::{Tls, TlsMode};
use crate::{ConnectionOptions, ManagerOptions};

const MOST_CREDITS: usize = 128;
const CREDITS_WITHOUT_A_POOL: usize = 8;
/// Receive buffers beyond the credits, for pages that need none.
const SPARE_BUFFERS: usize = 2;
/// Where the link buffers messages, the other pages wait there. Fewer buffers stay in the processor's cache.
const POSTED_ON_A_BUFFERING_LINK: usize = 2;

fn credits_for(own_pool: Option<PoolSize>) -> u16 {
    own_pool.map_or(CREDITS_WITHOUT_A_POOL, |pool| pool.count.min(MOST_CREDITS)) as u16
}

fn max_page_for(pool: Option<PoolSize>) -> usize {
    pool.map_or(0, |pool| pool.size.next_multiple_of(8) + MAX_HEADER + PAGE_OVERHEAD).max(CONTROL_PAGE)
}

#[derive(Clone)]
pub struct LinkSettings {
    pub options: Arc<ConnectionOptions>,
    pub secret: Option<Secret>,
    pub tls: Option<Tls>,
    pub hello: Hello,
    /// The manager's receive pool, if the link uses that.
    pub shared_receives: Option<PoolSize>,
}

impl LinkSettings {
    /// For a connection's first rail.
    pub fn new(
        options: &Arc<ConnectionOptions>,
        manager: &ManagerOptions,
        capabilities: &Capabilities,
        rails: usize,
        member: Option<Member>,
    ) -> Self {
        let own = capabilities.own_pool_size(options.receive);
        let shared_receives = manager.shared_receive.filter(|_| options.receive == Buffers::Shared);
        let hello = Hello {
            sends: options.send != Buffers::None,
            receives: options.receive != Buffers::None,
            rails: rails as u8,
            credits: credits_for(own),
            max_page: max_page_for(own.or(shared_receives)),
            window: options.effective_window() as u64,
            max_message: options.effective_max_message(),
            timeout: options.effective_peer_timeout(),
            member,
            metadata: options.metadata.clone(),
            generation: 0,
            pattern: options.pattern,
            resume_timeout: options.effective_resume_timeout(),
            pages_received: 0,
        };
        Self {
            options: options.clone(),
            secret: options.secret.clone(),
            tls: options.tls.clone(),
            hello,
            shared_receives,
        }
    }

    /// For its further rails, which prove a secret that the first has derived, and so need no certificates.
    pub fn for_further_rails(&self, secret: Secret) -> Self {
        Self {
            secret: Some(secret),
            tls: self.tls.as_ref().map(|_| Tls::anonymous()),
            hello: Hello { metadata: Vec::new(), ..self.hello.clone() },
            ..self.clone()
        }
    }

    pub fn tls_mode(&self) -> Option<TlsMode> {
        self.tls.as_ref().map(|tls| tls.mode)
    }

    /// For a link that has moved onto an endpoint, which may pin its pools and cannot share them. The first rail settles the
    /// size of every rail's pages.
    pub fn adapt_to_endpoint(&mut self, capabilities: &Capabilities, is_first_rail: bool) {
        self.shared_receives = None;
        if let Some(own) = capabilities.own_pool_size(self.options.receive).filter(|_| is_first_rail) {
            (self.hello.credits, self.hello.max_page) = (credits_for(Some(own)), max_page_for(Some(own)));
        }
    }

    /// Credits protect receive buffers, so a link that has none gives as many as it can.
    pub fn credits_on(&self, capabilities: &Capabilities) -> u16 {
        if capabilities.receives_in_place { MAX_CREDITS } else { self.hello.credits }
    }

    pub fn own_receives(&self, capabilities: &Capabilities) -> PoolSize {
        let for_credits = usize::from(self.hello.credits) + SPARE_BUFFERS;
        let count = if capabilities.buffers_messages { POSTED_ON_A_BUFFERING_LINK } else { for_credits };
        PoolSize { count, size: self.hello.max_page }
    }
}
