use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::places::MAX_CONCURRENT_CALLS;
use crate::channels::{Body, Part};
use crate::error::check_range;
use crate::protocol::require;
use crate::remote_error::Payload;
use crate::value::{Array, HEAD_BYTES, decode_frame, encode, encode_body};
use crate::{Error, ErrorKind, RemoteError, Result};

pub const CALL: u8 = 1;
pub const REPLY: u8 = 2;
pub const FAILED: u8 = 3;
pub const CANCEL: u8 = 4;
pub const ITEM: u8 = 5;
pub const END: u8 = 6;
pub const CREDIT: u8 = 7;
pub const DRAIN: u8 = 8;
pub const NEED: u8 = 9;
pub const READY: u8 = 10;

pub const THREW: u16 = 0;
pub const WRONG_SHAPE: u16 = 1;
pub const CANCELLED: u16 = 2;
pub const EXPIRED: u16 = 3;
pub const BAD_REQUEST: u16 = 4;
pub const BAD_REPLY: u16 = 5;
pub const OVERLOADED: u16 = 6;
pub const WRONG_RESULT: u16 = 7;

const EXPECTS_STREAM: u16 = 1;
const STREAMS_REQUEST: u16 = 2;

pub const MAX_METHODS: usize = 1 << 16;
const MAX_HEADER_BYTES: usize = 8 << 10;
/// A CALL's fixed fields, and the most that its headers can take.
const MAX_CALL_OVERHEAD: usize = 8 + (1 << 16);
const LONGEST_ERROR_TEXT: usize = 16 << 10;

pub type Headers = BTreeMap<String, String>;

/// The largest value that an end accepts. The head is not counted, so an array of exactly `max_message_size` fits.
pub fn largest_value(max_bytes: usize) -> usize {
    max_bytes + HEAD_BYTES
}

pub fn frame_limit(kind: u8, max_bytes: usize) -> Option<usize> {
    match kind {
        CALL => Some(largest_value(max_bytes) + MAX_CALL_OVERHEAD),
        REPLY | ITEM => Some(largest_value(max_bytes)),
        _ => None,
    }
}

pub fn check_size(name: &str, len: usize, max_bytes: usize) -> Result<()> {
    if len <= largest_value(max_bytes) {
        return Ok(());
    }
    let why = format!("the {name} has {} bytes, and its receiver accepts {max_bytes}", len - HEAD_BYTES);
    Err(Error::new(ErrorKind::MessageSize, why))
}

/// What a server adds to its OPEN.
pub fn server_additions(limit: Option<usize>, methods: &[&str], is_ready: bool) -> Result<Vec<u8>> {
    let (limit, names) = (limit.unwrap_or(0) as u32, encode(methods)?);
    Ok([&limit.to_le_bytes()[..], &(names.len() as u32).to_le_bytes(), &names, &[u8::from(!is_ready)]].concat())
}

/// Returns the limit on calls if the server has set one, the methods, and whether the server is ready.
pub fn read_server_additions(mut additions: Bytes) -> Result<(Option<usize>, Vec<String>, bool)> {
    let (limit, len) = (additions.try_get_u32_le()? as usize, additions.try_get_u32_le()?);
    let is_ready = additions.get(len as usize) != Some(&1);
    additions.truncate(len as usize);
    let methods: Vec<String> = decode_frame(additions)?;
    require(limit <= MAX_CONCURRENT_CALLS, "its limit on calls is out of range")?;
    require(methods.len() <= MAX_METHODS, "it lists too many methods")?;
    Ok(((limit > 0).then_some(limit), methods, is_ready))
}

fn check_headers(headers: &Headers) -> Result<()> {
    let bytes = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    check_range("the length of the headers", bytes, 0, MAX_HEADER_BYTES)
}

/// In milliseconds. One that is too long to state is none.
fn encode_timeout(timeout: Duration) -> u32 {
    i32::try_from(timeout.as_micros().div_ceil(1000).max(1)).unwrap_or(0) as u32
}

/// What a CALL has before its request.
#[derive(Default)]
pub struct CallHead {
    pub timeout: Option<Duration>,
    pub expects_stream: bool,
    pub streams_request: bool,
    /// Encoded, or empty for none.
    pub headers: Bytes,
}

impl CallHead {
    pub fn encode_headers(headers: &Headers) -> Result<Bytes> {
        check_headers(headers)?;
        Ok(if headers.is_empty() { Bytes::new() } else { encode(headers)? })
    }

    pub fn decode_headers(&self) -> Result<Headers> {
        let headers = if self.headers.is_empty() { Headers::new() } else { decode_frame(self.headers.clone())? };
        check_headers(&headers)?;
        Ok(headers)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(128 + self.headers.len());
        out.put_u32_le(self.timeout.map_or(0, encode_timeout));
        out.put_u16_le(self.headers.len() as u16);
        out.put_u16_le(
            u16::from(self.expects_stream) * EXPECTS_STREAM + u16::from(self.streams_request) * STREAMS_REQUEST,
        );
        out.put_slice(&self.headers);
        out.resize(out.len().next_multiple_of(8), 0);
        out
    }

    /// A copy of a whole CALL, with another timeout.
    pub fn with_timeout(frame: &Body, timeout: Duration) -> Body {
        let mut parts = frame.to_parts();
        if let Some(Part::Bytes(first)) = parts.first_mut() {
            *first = [&encode_timeout(timeout).to_le_bytes(), &first[size_of::<u32>()..]].concat().into();
        }
        Body::of_parts(parts)
    }

    /// Leaves the request in `frame`.
    pub fn decode(frame: &mut Bytes) -> Result<Self> {
        let (millis, len, flags) = (frame.try_get_u32_le()?, frame.try_get_u16_le()?.into(), frame.try_get_u16_le()?);
        require(usize::next_multiple_of(len, 8) <= frame.len(), "a frame is cut short")?;
        Ok(Self {
            timeout: (millis != 0).then(|| Duration::from_millis(millis.into())),
            expects_stream: flags & EXPECTS_STREAM != 0,
            streams_request: flags & STREAMS_REQUEST != 0,
            headers: frame.split_to(len.next_multiple_of(8)).slice(..len),
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Code {
    Text(String),
    Number(f64),
}

/// The details are a value of their own inside this one, so that the error arrives even if they cannot be read.
#[derive(Serialize, Deserialize)]
struct Thrown {
    name: String,
    message: String,
    code: Option<Code>,
    details: Option<Array<u8>>,
    /// Why there are no details.
    unsent: Option<String>,
}

pub fn encode_thrown(RemoteError { name, message, code, payload }: &RemoteError) -> Body {
    let cut = |text: &String| text.chars().take(LONGEST_ERROR_TEXT).collect();
    let code = code.as_ref().map(|code| match payload.numeric_code.filter(|number| number.to_string() == *code) {
        Some(number) => Code::Number(number),
        None => Code::Text(cut(code)),
    });
    let (details, unsent) = (payload.details.clone().map(Array::from), payload.unsent.as_ref().map(cut));
    encode_body(&Thrown { name: cut(name), message: cut(message), code, details, unsent }, Vec::new())
        .unwrap_or(Body::EMPTY)
}

pub fn decode_thrown(body: Bytes) -> Result<RemoteError> {
    let Thrown { name, message, code, details, unsent } = decode_frame(body)?;
    let (code, numeric_code) = match code {
        Some(Code::Text(text)) => (Some(text), None),
        Some(Code::Number(number)) => (Some(number.to_string()), Some(number)),
        None => (None, None),
    };
    let payload = Box::new(Payload { numeric_code, details: details.map(Array::into_bytes), unsent });
    Ok(RemoteError { name, message, code, payload })
}
