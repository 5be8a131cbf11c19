//! Asks libfabric for a route, and explains why there is none.

use std::cell::RefCell;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use super::link::capabilities_of;
use crate::fabric::{Errno, Info, Request, Role};
use crate::link::resolve::may_have_verbs;
use crate::link::{Devices, LinkRequest, MovePolicy};
use crate::{Address, Error, ErrorKind, Result};

/// libfabric lists every interface to find a tcp route, which takes longer than the dial. So a route is reused for this long.
const ROUTE_LIFETIME: Duration = Duration::from_millis(100);

struct RecentRoute {
    ends: (SocketAddr, Option<SocketAddr>),
    info: Info,
    found_at: Instant,
}

thread_local!(static RECENT_TCP_ROUTE: RefCell<Option<RecentRoute>> = const { RefCell::new(None) });

/// What a connected queue keeps in a [`LinkRequest`].
pub enum Route {
    Dial(Info),
    Accept(Request),
}

impl Route {
    pub fn info(&self) -> &Info {
        match self {
            Self::Dial(info) => info,
            Self::Accept(request) => request.info(),
        }
    }

    pub fn set_depths(&mut self, send: usize, receive: Option<usize>) {
        match self {
            Self::Dial(info) => info.set_depths(send, receive),
            Self::Accept(request) => request.set_depths(send, receive),
        }
    }

    pub fn into_link_request(self) -> Result<LinkRequest> {
        let info = self.info();
        let remote = info.destination().ok_or_else(|| Errno(libc::EAFNOSUPPORT).during("fi_getinfo"))?;
        let (remote, capabilities) = (Address::of_socket(remote, &info.provider()), capabilities_of(&info.limits()));
        Ok(LinkRequest { remote, capabilities, move_policy: MovePolicy::Never, details: Box::new(self) })
    }
}

pub fn find_route(provider: &str, to: SocketAddr, from: Option<SocketAddr>, devices: &Devices) -> Result<LinkRequest> {
    let usual = if provider == "tcp" { find_tcp_route(to, from) } else { find(provider, Role::Dial { to, from }) }?;
    if devices.allow(&usual) {
        return Route::Dial(usual).into_link_request();
    }
    // A source address is what picks the device.
    let allowed =
        Info::all()?.into_iter().filter(|info| from.is_none() && info.provider() == provider && devices.allow(info));
    let sources = allowed.filter_map(|info| info.source()).filter(|source| source.is_ipv4() == to.is_ipv4());
    let mut routes = sources.filter_map(|source| Info::find(provider, Role::Dial { to, from: Some(source) }).ok());
    Route::Dial(routes.find(|info| devices.allow(info)).ok_or_else(|| devices.refusal(&usual))?).into_link_request()
}

fn find_tcp_route(to: SocketAddr, from: Option<SocketAddr>) -> Result<Info> {
    RECENT_TCP_ROUTE.with_borrow_mut(|recent| {
        let route = match recent.take() {
            Some(route) if route.ends == (to, from) && route.found_at.elapsed() < ROUTE_LIFETIME => route,
            _ => {
                RecentRoute { ends: (to, from), info: find("tcp", Role::Dial { to, from })?, found_at: Instant::now() }
            }
        };
        recent.insert(route).info.try_clone()
    })
}

pub fn find(provider: &str, role: Role) -> Result<Info> {
    match Info::find(provider, role) {
        Err(error) if error.kind() == ErrorKind::NoProvider => check_route(provider, role).and(Err(error)),
        found => found,
    }
}

/// libfabric says "no data" whatever the reason. A datagram socket learns the real one, and sends nothing.
fn check_route(provider: &str, role: Role) -> Result<()> {
    let local = match role {
        Role::Listen(address) => SocketAddr::new(address.ip(), 0),
        Role::Dial { from: Some(from), .. } => from,
        Role::Dial { to, .. } if to.is_ipv4() => (Ipv4Addr::UNSPECIFIED, 0).into(),
        Role::Dial { .. } => (Ipv6Addr::UNSPECIFIED, 0).into(),
    };
    let socket = UdpSocket::bind(local)
        .map_err(|error| Error::system(&format!("use the local address {}", local.ip()), error))?;
    let Role::Dial { to, .. } = role else { return Ok(()) };
    let source = socket.connect(to).and_then(|()| socket.local_addr());
    let source = source.map_err(|error| Error::system("reach the host", error))?;
    // verbs asks the network for the peer's hardware address, so this is how a host that is down shows.
    if may_have_verbs(source) && Info::find(provider, Role::Listen(source)).is_ok() {
        return Err(Error::new(ErrorKind::Unreachable, format!("cannot reach the host over {provider}")));
    }
    Ok(())
}
