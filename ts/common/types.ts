// The plain data of the public API. A callback is declared as a method, so that its parameters may be narrower.
import type { X509Certificate } from 'node:crypto'
import type { WeftError } from './errors'

/**
 * `'host:port'`, `'[::1]:9000'`, `'verbs://host:port'`, `'tcp://host:port'`, `'shm://host:port'`, a URL of the last three,
 * or an object. Port 0 listens on a free port, and every address of a host name is tried.
 *
 * With no provider at either end, two ends on one host use shared memory. `shm://` demands it, and `tcp://` forbids it.
 * A connectionless provider, as in `efa://host:port`, is demanded likewise, and its ends meet over tcp at that address.
 */
export type AddressLike = string | URL | { host: string; port: number; provider?: string | undefined }

/** Plain data, so that it survives JSON and `postMessage`. As a string it is `host:port`. */
export interface Address {
  /** An IP address, without brackets. */
  host: string
  port: number
  /** What two ends meet over: `'tcp'` or `'verbs'`. A listener's may be one that they move onto, or `'auto'` if it offers more than one. */
  provider: string
}

/** Strings go as UTF-8. An array is gathered into one message. */
export type Data = ArrayBufferView | ArrayBuffer | string | readonly ArrayBufferView[]

/** Limits how long a call may wait. */
export interface Deadline {
  /** `Infinity` waits for ever; 0 succeeds only if no wait is needed. A timeout rejects with ETIMEDOUT. */
  timeoutMs?: number | undefined
  /** Aborting rejects with the signal's own reason. */
  signal?: AbortSignal | undefined
}

/** The libfabric in use and what it offers on this host. */
export interface FabricInfo {
  /** Such as `'1.17'`. */
  version: string
  /** The file that was loaded. */
  library: string
  /** Where it was found, in the order of the search: `WEFTNET_LIBFABRIC`, the system, the platform package. */
  source: 'environment' | 'system' | 'carried'
  providers: ProviderInfo[]
}

/** A provider at one local address. */
export interface ProviderInfo {
  provider: string
  /** The device or network interface. */
  domain: string
  host: string
  /** The largest single libfabric message. weftnet's own messages may be larger. */
  maxMessageSize: number
}

/** A pool of at most 1 GiB. */
export interface PoolSize {
  /** The number of buffers: 1 to 65,536. */
  count: number
  /** The bytes in each: 64 to 4 MiB. */
  size: number
}

/** Settings for everything that one {@link ConnectionManager} opens. */
export interface ManagerOptions {
  /**
   * Default 'auto': verbs where both ends have it, else shared memory on one host, else efa or cxi, else tcp. An address's
   * own provider wins, even the 'auto' of a listener's address.
   */
  provider?: 'auto' | 'tcp' | 'verbs' | 'shm' | (string & {}) | undefined
  /**
   * Use only these devices, named as `weftnet info` lists them, for verbs and the connectionless providers. With an
   * unknown one, listening and dialling reject with ERR_NO_PROVIDER.
   */
  devices?: readonly string[] | undefined
  /** The longest that it keeps polling after traffic before it sleeps. 0 never spins. By default mostly 200, and at most 1,000. */
  spinMicroseconds?: number | undefined
  /** The pool that connections send from with `sendBuffers: 'shared'`. Each may hold a quarter of it. */
  sharedSendBuffers?: PoolSize | undefined
  /** The pool that connections receive into with `receiveBuffers: 'shared'`. Each device gets one. */
  sharedReceiveBuffers?: PoolSize | undefined
  /** Regions are registered on first use; idle ones are unregistered, oldest first, beyond this. Default 1 GiB. */
  registrationCacheBytes?: number | undefined
}

/** Settings for one end of a connection. The two ends' sizes need not match. */
export interface ConnectionOptions {
  /**
   * 'messages' (default): the weftnet protocol.
   * 'raw': one send is one libfabric message and nothing else is on the wire, to talk to any FI_EP_MSG program. A
   * message must fit one buffer (64 KiB or more by default), `flush` and `close` wait only for local completion, and
   * `end` closes. Tags, heartbeats, secret, tls, rails, resuming, remote memory and shared receives fail with ERR_CAPABILITY.
   */
  protocol?: 'messages' | 'raw' | undefined
  /** `false` makes this end receive-only. */
  sendBuffers?: PoolSize | 'shared' | false | undefined
  /** `false` makes this end send-only. */
  receiveBuffers?: PoolSize | 'shared' | false | undefined
  /**
   * How much the peer may send that has not been read. One larger message is let in when nothing else waits. Default
   * 4 MiB. For calls and topics, docs/limits.md says what it bounds.
   */
  receiveWindowBytes?: number | undefined
  /** The largest message accepted, up to 2 GiB. The sender learns it, and fails there with EMSGSIZE. Default 64 MiB. */
  maxMessageSize?: number | undefined
  /** A peer silent for this long is lost. Default 10,000; 0 turns it off. A busy event loop is not silence. */
  peerTimeoutMs?: number | undefined
  /**
   * How long the connection outlives its last rail while the dialler dials again. Calls wait meanwhile, and nothing is
   * lost, repeated or reordered. After that it fails as it would have at once. The lower of the two ends' values holds;
   * default 0. A peer that was restarted or that destroyed the connection is ECONNRESET as soon as it answers.
   *
   * A lost rail beside a live one is redialled whatever this is. Resuming and redialling both need the peer's
   * listener to be open still.
   */
  resumeTimeoutMs?: number | undefined
  /**
   * Both ends prove that they hold it before anything else passes. It never crosses the wire. Only `tls` encrypts.
   *
   * `false`, or leaving the key out, means no secret. A key that is present with `undefined`, `null` or an empty value is
   * a TypeError, because that is what an unset environment variable or an empty file gives.
   */
  secret?: string | Uint8Array | false
  /**
   * TLS 1.3 keys seal everything after the greeting, `metadata` and remote memory included. Both ends must set it, or the
   * dial fails with ERR_AUTH, as does a certificate that does not verify. `true` needs no certificates: `secret` vouches
   * for the keys, and without one it is a TypeError. With certificates, the dialler needs `ca` and the listener `cert`
   * and `key`; a listener with `ca` demands a certificate of each caller; a `secret` must match too. All are PEM.
   * `servername` is by default the host that was dialled. It may be a URI, such as a SPIFFE id, which must then be a URI name of
   * the listener's certificate.
   *
   * As with `secret`, a `cert`, `key` or `ca` that is `false` or left out means none, and one that is `undefined`, `null`
   * or empty is a TypeError.
   */
  tls?:
    | boolean
    | {
        cert?: string | Uint8Array | false
        key?: string | Uint8Array | false
        ca?: string | Uint8Array | false
        servername?: string | undefined
      }
    | undefined
  /** Up to 4 KiB that the peer sees as `peerMetadata`. */
  metadata?: string | Uint8Array | undefined
  /**
   * On verbs, keeps each Region that `receiveInto` has used registered, so that later messages into it register nothing.
   * The peer then holds a key that can write all of that Region, until it is freed or the connection closes. By default
   * a key covers one message, and ends with it.
   */
  keepRegionsOpen?: boolean | undefined
}

/** Certificates to use from now on, as PEM. A part that is left out stays as it is. */
export interface SecureContext {
  cert?: string | Uint8Array
  key?: string | Uint8Array
  ca?: string | Uint8Array
}

/** A Listener, Mesh, RpcServer, RpcClient, Publisher or Subscriber. */
export interface Renewable {
  /** For connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void
}

/** Settings for dialling. `timeoutMs` is 10,000 by default. */
export interface ConnectOptions extends ConnectionOptions, Deadline {
  /**
   * Keep trying until `timeoutMs`, with backoff, while the name is unknown or the address is refused, unreachable or
   * silent. Each attempt looks the name up afresh. A listener's own refusal is final.
   */
  retry?: boolean | undefined
  /** The address of the local interface to leave by. */
  localHost?: string | undefined
}

/** Settings for listening. Accepted connections take them as their own. */
export interface ListenOptions extends ConnectionOptions {
  /** Callers past this, or turned down by `admit`, fail with ERR_REJECTED. */
  maxConnections?: number | undefined
  /** Decides on each caller, once it has proved the secret. Only `true` admits; a throw turns the caller down. */
  admit?:
    | {
        admit(peer: {
          remoteAddress: Address
          metadata: Buffer
          certificate?: X509Certificate | undefined
        }): boolean | Promise<boolean>
      }['admit']
    | undefined
}

/** A message that has arrived. */
export interface Message {
  /**
   * The reader's for good, with a `byteOffset` that is a multiple of 8. Like Node's pooled Buffers, small ones share
   * an ArrayBuffer with their neighbours from the same connection, so copy one before you transfer or detach it.
   */
  data: Buffer
  /** An integer from 0 (the default) to 2^53 - 1. */
  tag: number
}

/** How a connection ended. */
export interface CloseInfo {
  /** Absent only if the close was graceful and the peer got every message that this end sent. */
  error?: WeftError
  /** The peer is known to have received this many of the messages sent: where to resume. */
  messagesAcknowledged: number
  /** Keys of the zero-copy sends that never completed, in send order. */
  pendingKeys: number[]
}

/** The option of a transfer that tells the owner of the memory when the transfer is over. */
export interface Notify {
  /**
   * An ordinary message, which the owner receives only after every byte has been read or written, and never after a failure.
   * `data` is copied at the call. The transfer's promise resolves once the message is sent, as `send`'s would. It rejects if the
   * message cannot be sent, and the error then says that every byte has moved.
   */
  notify?: { data: Data; tag?: number | undefined } | undefined
}

/** Ranges in the peer's exposed memory and in local memory. The lists have one length, from 0 to 1,048,576. */
export interface Ranges extends Deadline {
  /** Where each range starts in the peer's exposed memory, in bytes. */
  remoteOffsets: ArrayLike<number>
  /** Where each range starts in the target or source, in bytes. */
  localOffsets: ArrayLike<number>
  /** One length for each range, or one for all. */
  byteLengths: ArrayLike<number> | number
  /** Called as the bytes move. If it throws, the transfer fails with that error. */
  onProgress?: TransferOptions['onProgress']
}

/** Settings for one remote read or write. */
export interface TransferOptions extends Deadline {
  /** A message for the owner of the memory, once every byte has moved: see {@link Notify}. */
  notify?: Notify['notify']
  /** Where in the exposed memory to start. Default 0. */
  remoteOffset?: number | undefined
  /** Called as the bytes move. If it throws, the transfer fails with that error. */
  onProgress?: { onProgress(bytesDone: number, bytesTotal: number): void }['onProgress'] | undefined
}

/** A connection's counters. */
export interface ConnectionStats {
  messagesSent: number
  /** Messages that have arrived whole, read or not. */
  messagesReceived: number
  messagesAcknowledged: number
  bytesSent: number
  bytesReceived: number
  /** Times that a send found no room. */
  sendStalls: number
  /** The bytes of the messages that have arrived and that nobody has read. */
  unreadBytes: number
  /** Why a send would wait now: the peer's reader, this end's pool, or a rail that is full or down. */
  waitingFor: 'reader' | 'buffers' | 'link' | undefined
  /** Since anything came from the peer, heartbeats included. */
  silentMs: number
  /** In the order of the dialler's addresses. Their bytes include headers. `redials` counts the dials that joined. */
  rails: {
    remoteAddress: Address
    up: boolean
    transport: string
    redials: number
    bytesSent: number
    bytesReceived: number
  }[]
}

/** A manager's counters. The totals are over every connection that it has had, so they never fall. */
export interface ManagerStats {
  /** Those that are open. */
  connections: number
  connectionsOpened: number
  /** Those that have opened, and then ended without a goodbye. */
  connectionsFailed: number
  messagesSent: number
  messagesReceived: number
  bytesSent: number
  bytesReceived: number
  /** Everything that is registered with a device: pools, the cache and exposures. */
  registeredBytes: number
  registrationCache: { searches: number; hits: number; deletes: number; bytes: number }
}
