//! A method that is declared once, for its server and its clients.

use std::fmt;
use std::marker::PhantomData;

/// A method's name with the types of its request and its reply. Either type may be [`Items`](crate::Items), for a stream.
///
/// ```
/// use weftnet::{Items, Method};
///
/// pub const GET: Method<String, Option<u64>> = Method::new("get");
/// pub const WATCH: Method<String, Items<u64>> = Method::new("watch");
///
/// # async fn run(client: weftnet::RpcClient) -> weftnet::Result<()> {
/// let service = weftnet::Service::new().handle(GET, async |key, _| Ok(key.parse().ok()));
/// let value: Option<u64> = client.method(GET).call("7").await?;
/// # Ok(())
/// # }
/// ```
///
/// A request of another type does not compile:
///
/// ```compile_fail,E0277
/// # const GET: weftnet::Method<String, Option<u64>> = weftnet::Method::new("get");
/// # async fn run(client: weftnet::RpcClient) {
/// client.method(GET).call(&7u64).await;
/// # }
/// ```
///
/// Nor does a reply of another type:
///
/// ```compile_fail,E0308
/// # const GET: weftnet::Method<String, Option<u64>> = weftnet::Method::new("get");
/// weftnet::Service::new().handle(GET, async |key, _| Ok(key));
/// ```
///
/// Nor does a call of the wrong shape:
///
/// ```compile_fail,E0599
/// # const WATCH: weftnet::Method<String, weftnet::Items<u64>> = weftnet::Method::new("watch");
/// # async fn run(client: weftnet::RpcClient) {
/// client.method(WATCH).call("7").await;
/// # }
/// ```
pub struct Method<Request, Reply> {
    name: &'static str,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Method<Request, Reply> {
    /// Node knows the method by this name.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<Request, Reply> Clone for Method<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Reply> Copy for Method<Request, Reply> {}

impl<Request, Reply> fmt::Debug for Method<Request, Reply> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Method({:?})", self.name)
    }
}

/// What names the method of a call: a [`Method`], or a bare name. With a bare name, `Declared` is `()`, and the call's types are
/// checked only when it runs.
pub trait MethodName<'a, Declared> {
    /// The name.
    fn into_name(self) -> &'a str;
}

impl<'a, T: AsRef<str> + ?Sized> MethodName<'a, ()> for &'a T {
    fn into_name(self) -> &'a str {
        self.as_ref()
    }
}

impl<'a, Request, Reply> MethodName<'a, Self> for Method<Request, Reply> {
    fn into_name(self) -> &'a str {
        self.name
    }
}
