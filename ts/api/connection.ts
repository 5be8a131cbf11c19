import { X509Certificate } from 'node:crypto'
import { EventEmitter } from 'node:events'
import type { Duplex } from 'node:stream'
import { named } from '../common/address'
import { dataOf, deadlineOf, integer, optional, optionsOf, refuseUnknown, viewOf, viewsOf } from '../common/checks'
import { nothing } from '../common/deadline'
import { afterAdding, afterRemoving } from '../common/emitters'
import { markObserved, rejectedSend } from '../common/promises'
import type {
  Address,
  CloseInfo,
  ConnectionStats,
  Data,
  Deadline,
  Message,
  Notify,
  Ranges,
  TransferOptions,
} from '../common/types'
import type { Access, Exposure } from '../memory/exposures'
import { MessageIterator } from '../receive/iterator'
import type { Driver } from '../runtime/driver'
import type { PageWriter } from '../send/page-writer'
import { lendBuffer, type SendBuffer } from '../send/send-buffer'
import { ConnectionState } from './connection-state'
import { streamOf } from './stream'

const NO_DEADLINE: Deadline = {}
/** A constant, which the compiler need not look up for each message. */
const Bytes = Uint8Array

/** The events of a {@link Connection}, with their arguments. */
export interface ConnectionEvents {
  /** A listener's promise is not awaited: for slow work, iterate or `pause()`. */
  message: [data: Buffer, tag: number]
  close: [info: CloseInfo]
  /** A rail has gone down or come up, and the connection goes on. `index` is its place among the dialler's addresses. */
  rail: [change: { index: number; up: boolean }]
}

/**
 * Whole messages, in order, once each. Each goes to the oldest matching `receive` call or iterator, else to
 * the 'message' listeners, else it waits; while messages wait, the sender is slowed.
 *
 * There is no 'error' event. A failure rejects what is pending and is reported by `closed` and 'close';
 * if nothing observes it, it becomes a process warning. An unawaited `send` is never an unhandled rejection.
 * What arrived before a close can still be read, and listeners get it before 'close'.
 */
export class Connection extends EventEmitter<ConnectionEvents> implements AsyncIterable<Message>, AsyncDisposable {
  /** The same at both ends, unless it is raw, and no secret: for logs. */
  readonly id: string
  readonly localAddress: Address
  /** Its `provider` is the one that the two ends met over. */
  readonly remoteAddress: Address
  /** What carries its first rail: 'tcp', 'verbs', or 'shm' for shared memory. */
  readonly transport: string
  /** The peer's `metadata` option. */
  readonly peerMetadata: Buffer
  /** What both ends' options allow this end to do. */
  readonly capabilities: { send: boolean; receive: boolean }
  readonly #state: ConnectionState
  readonly #pageWriter: PageWriter
  #stream: Duplex | undefined
  #peerCertificate: X509Certificate | undefined

  private constructor(driver: Driver, id: number) {
    super()
    this.#state = new ConnectionState(driver, id, this as EventEmitter)
    this.#pageWriter = this.#state.sender.pageWriter
    const { localAddress, remoteAddress, transport, peerMetadata, sends, receives } = this.#state.description
    this.id = this.#state.description.id
    this.localAddress = named(localAddress)
    this.remoteAddress = named(remoteAddress)
    this.transport = transport
    this.peerMetadata = peerMetadata
    this.capabilities = { send: sends, receive: receives }
  }

  /** @internal */
  static open(driver: Driver, id: number): [Connection, ConnectionState] {
    const connection = new Connection(driver, id)
    return [connection, connection.#state]
  }

  static {
    afterAdding(Connection.prototype, 'message', (connection) => connection.#state.receiver.handleListeners())
    afterRemoving(Connection.prototype, 'message', (connection) => connection.#state.receiver.handleListeners())
    afterAdding(Connection.prototype, 'data', () =>
      process.emitWarning("a Connection never emits 'data': listen for 'message', or use stream()", 'WeftWarning'),
    )
  }

  /** The certificate that the peer proved. `admit` gets it too, as `certificate`. */
  get peerCertificate(): X509Certificate | undefined {
    const encoded = this.#state.description.peerCertificate
    this.#peerCertificate ??= encoded && new X509Certificate(encoded)
    return this.#peerCertificate
  }

  /**
   * Copies, waiting for room. Resolves when `data` may be reused, which is not delivery. All ways of sending keep
   * their call order, awaited or not. A message leaves promptly even if this thread then blocks. A deadline
   * withdraws a message only before any of it has left.
   */
  send(data: Data, tagOrOptions: number | (Deadline & { tag?: number | undefined }) = 0): Promise<void> {
    const isSimple = data instanceof Bytes && typeof tagOrOptions === 'number' && tagOrOptions >>> 0 === tagOrOptions
    const isPacked = isSimple ? this.#pageWriter.write(data, tagOrOptions) : false
    return isPacked ? this.#pageWriter.written : this.#send(data, tagOrOptions)
  }

  #send(data: Data, tagOrOptions: unknown): Promise<void> {
    try {
      const hasOptions = typeof tagOrOptions === 'object'
      const tag = integer('tag', hasOptions ? (optionsOf(tagOrOptions).tag ?? 0) : tagOrOptions)
      const deadline = hasOptions ? deadlineOf(tagOrOptions, 'tag') : NO_DEADLINE
      const bytes = dataOf(data)
      const isPacked = deadline.signal?.aborted ? false : this.#pageWriter.tryWrite(bytes, tag)
      return isPacked ? this.#pageWriter.written : this.#state.sender.send(bytes, tag, deadline)
    } catch (error) {
      return rejectedSend(error)
    }
  }

  /**
   * The fastest way to send. `false`: no room, or earlier sends wait, and nothing was sent. Throws where `send` would
   * reject. After 32 MiB or 200 ms in one iteration of the event loop it says `false` once, so that falling back on
   * `await send` lets timers fire.
   */
  trySend(data: Data, tag = 0): boolean {
    const isSimple = data instanceof Bytes && typeof tag === 'number' && tag >>> 0 === tag
    const isPacked = isSimple && !this.#pageWriter.isRefusalDue ? this.#pageWriter.write(data, tag) : false
    return isPacked ? true : this.#trySend(data, tag)
  }

  #trySend(data: Data, tag: number): boolean {
    const bytes = dataOf(data)
    if (this.#pageWriter.isRefusalDue) {
      this.#pageWriter.isRefusalDue = false
      return false
    }
    try {
      const isPacked = this.#pageWriter.tryWrite(bytes, integer('tag', tag))
      return isPacked ? true : this.#state.sender.trySend(bytes, tag)
    } catch (error) {
      throw markObserved(error)
    }
  }

  /** Bytes of `send` calls that are waiting for room. */
  get queuedBytes(): number {
    return this.#state.sender.queuedBytes
  }

  /**
   * Views of a Region go uncopied; other parts, such as a header, are copied. Resolves when `data` may be reused. If
   * it never completes, its `key` is among the close's `pendingKeys`.
   */
  sendZeroCopy(
    data: ArrayBufferView | readonly ArrayBufferView[],
    options?: { tag?: number | undefined; key?: number | undefined },
  ): Promise<void> {
    try {
      const given = optionsOf(options)
      refuseUnknown(given, ['tag', 'key'])
      return this.#state.sender.sendZeroCopy(
        viewsOf(data),
        optional(given, 'tag', integer) ?? 0,
        optional(given, 'key', integer),
      )
    } catch (error) {
      return rejectedSend(error)
    }
  }

  /** Lends a send buffer to fill in place. */
  async acquireBuffer(options?: Deadline): Promise<SendBuffer> {
    const { sender } = this.#state
    return lendBuffer(await sender.acquire(deadlineOf(options)), sender)
  }

  /** How many buffers `acquireBuffer` could lend now. */
  get availableBuffers(): number {
    return this.#state.availableBuffers(false)
  }

  /** The fewest buffers available since the last call: for sizing pools. */
  takeMinAvailableBuffers(): number {
    return this.#state.availableBuffers(true)
  }

  /** Resolves when everything sent so far has reached the peer's library. Never needed to get a message moving. */
  async flush(options?: Deadline): Promise<void> {
    return this.#state.flush(deadlineOf(options))
  }

  /**
   * The next message, or the next with this tag. Rejects once none can come: with ERR_CLOSED or the close's error,
   * or with ERR_WOULD_DEADLOCK when other tags fill the window and nothing else is reading.
   */
  receive(options?: Deadline & { tag?: number | undefined }): Promise<Message> {
    const { receiver } = this.#state
    const message = options === undefined ? receiver.takeAtHand() : undefined
    if (message) return Promise.resolve(message)
    return new Promise((resolve, fail) => {
      const take = (data: Uint8Array, tag: number) => resolve({ data: data as Buffer, tag })
      receiver.wait({ tag: optional(optionsOf(options), 'tag', integer), take, fail }, deadlineOf(options, 'tag'))
    })
  }

  /** Everything that waits, at least one message. */
  receiveMany(options?: Deadline): Promise<Message[]> {
    const { receiver } = this.#state
    return new Promise((resolve, fail) => {
      const take = (data: Uint8Array, tag: number) => {
        const messages = [{ data: data as Buffer, tag }]
        receiver.takeRest(messages)
        resolve(messages)
      }
      receiver.wait({ wantsAll: true, take, fail }, deadlineOf(options))
    })
  }

  /**
   * The next message, placed in `target`: uncopied if it has 128 KiB or more, `target` is a Region's and the call was
   * already pending. Several may be. One that does not fit rejects with EMSGSIZE and stays unread. A deadline withdraws
   * the call only before its message has begun to arrive in `target`.
   */
  receiveInto(target: ArrayBufferView, options?: Deadline): Promise<{ byteLength: number; tag: number }> {
    return new Promise((resolve, fail) => {
      const take = (data: Uint8Array, tag: number) => resolve({ byteLength: data.length, tag })
      this.#state.receiver.wait({ target: viewOf('target', target), take, fail }, deadlineOf(options))
    })
  }

  /** Drops the oldest unread message with this tag, or else the next that comes: for a reply that nobody awaits. */
  discard(tag: number): void {
    this.#state.receiver.discard(integer('tag', tag))
  }

  /** Stops 'message' events at once. So does a `close` or `destroy` from inside a 'message' listener. */
  pause(): this {
    this.#state.receiver.setPaused(true)
    return this
  }

  /** Lets 'message' events flow again. */
  resume(): this {
    this.#state.receiver.setPaused(false)
    return this
  }

  /**
   * The connection as a byte stream, for `pipeline`. Ending it calls `end()`. The connection stays open until both
   * ends have ended, so `close()` it after a transfer that goes one way.
   */
  stream(): Duplex {
    this.#stream ??= streamOf(this, this.#state)
    return this.#stream
  }

  /** Lets the peer read or write this view of a Region with no JavaScript running here. */
  expose(view: ArrayBufferView, access: Access): Exposure {
    return this.#state.remoteMemory().exposures.expose(view, access)
  }

  /**
   * Fills `target` from the peer's exposed memory. Like `write`, it settles only when the memory is no longer touched,
   * so a cancelled transfer that cannot be withdrawn, and does not move for about a second, destroys the connection.
   * A bad token or range fails the call alone. Memory that is not a Region's is staged through a copy.
   */
  async read(token: Uint8Array, target: ArrayBufferView, options?: TransferOptions): Promise<void> {
    return this.#state.remoteMemory().transfers.one('read', token, target, options)
  }

  /** Once it resolves, the bytes are in the peer's memory. */
  async write(token: Uint8Array, source: ArrayBufferView, options?: TransferOptions): Promise<void> {
    return this.#state.remoteMemory().transfers.one('write', token, source, options)
  }

  /**
   * Reads many ranges into `target`, as one transfer with one promise. The ranges are all checked first, so a bad one moves
   * nothing, and its RangeError gives its index. The lists may be reused as soon as this returns. A byte that several ranges
   * cover gets the value of any one of them.
   */
  async readMany(token: Uint8Array, target: ArrayBufferView, ranges: Ranges & Notify): Promise<void> {
    return this.#state.remoteMemory().transfers.many('read', token, target, ranges)
  }

  /** Writes many ranges of `source`, by the rules of `readMany`. Once it resolves, they are all in the peer's memory. */
  async writeMany(token: Uint8Array, source: ArrayBufferView, ranges: Ranges & Notify): Promise<void> {
    return this.#state.remoteMemory().transfers.many('write', token, source, ranges)
  }

  /** Sends nothing more and flushes; the peer's iteration ends, and it may go on sending. When both have ended, it closes. */
  async end(options?: Deadline): Promise<void> {
    return this.#state.end(deadlineOf(options))
  }

  /**
   * Delivers everything sent, then closes both ways. Never waits for this end's unread messages: what the peer
   * still has queued beyond the window is refused, and the peer is told so with ERR_CLOSED.
   * Rejects, and destroys, if it cannot by the deadline: by default, 10,000 ms in which nothing moves, not counting
   * an outage. A second call
   * gives the same outcome. After `destroy`, it resolves and promises nothing.
   */
  close(options?: Deadline): Promise<void> {
    try {
      return this.#state.close(deadlineOf(options))
    } catch (error) {
      return Promise.reject(error)
    }
  }

  /** Closes at once. What is pending rejects with ERR_CLOSED, whose `cause` is `reason`, and the peer sees ECONNRESET. */
  destroy(reason?: Error): void {
    this.#state.destroy(reason)
  }

  /** Never rejects. */
  get closed(): Promise<CloseInfo> {
    return this.#state.observe()
  }

  /** Its counters, which stay readable after the close. */
  stats(): ConnectionStats {
    const stats = this.#state.stats()
    for (const rail of stats.rails) named(rail.remoteAddress)
    return stats
  }

  /** Lets the open connection keep the process alive, as it does by default. */
  ref(): this {
    this.#state.setRef(true)
    return this
  }

  /**
   * Lets the process exit while the connection is open, once what it has sent is delivered. That is no goodbye: the
   * peer reads those messages, and then sees ECONNRESET.
   */
  unref(): this {
    this.#state.setRef(false)
    return this
  }

  /** Ends when the peer ends or either end closes, and throws on a failure. `break` leaves the connection open. */
  [Symbol.asyncIterator](): AsyncIterableIterator<Message> {
    return new MessageIterator(this.#state.receiver)
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
