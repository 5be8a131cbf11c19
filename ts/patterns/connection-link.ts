// A connection, as the rules of calls and topics see it.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import { nothing } from '../common/deadline'
import { WeftError } from '../common/errors'
import { now } from '../common/timers'
import type { Address } from '../common/types'
import type { Link, LinkProgress } from '../frames/link'
import type { Multiplexer } from '../frames/multiplexer'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import { native } from '../runtime/native'
import type { Pacer } from '../runtime/pacer'

/** Asking the network costs several system calls, so a busy connection does it only this often. */
const CHECK_INTERVAL_MS = 50

export class ConnectionLink implements Link {
  readonly remoteAddress: Address
  readonly connection: Connection
  isInOutage = false
  hasEnded = false
  readonly #state: ConnectionState
  readonly #driver: Driver
  readonly #pacer: Pacer
  #checkedAt = 0

  /** The links of one server or client share a pacer, so that together they keep the event loop for only a moment. */
  constructor(driver: Driver, pacer: Pacer, connection: Connection, state: ConnectionState) {
    this.#driver = driver
    this.#pacer = pacer
    this.connection = connection
    this.#state = state
    this.remoteAddress = connection.remoteAddress
  }

  /** The connection keeps no process alive: the pattern's end does. */
  start(multiplexer: Multiplexer): void {
    this.connection.unref()
    this.connection.on('message', (data, tag) => multiplexer.handleMessage(data, tag))
    // A peer that has closed has no use for the last frames of this end, so their loss is no failure.
    this.connection.on('close', ({ error }) => multiplexer.handleClose(this.#state.hasPeerEnded ? undefined : error))
    this.connection.on('rail', () => {
      this.isInOutage = this.connection.stats().rails.every(({ up }) => !up)
    })
    this.#state.handOut()
  }

  trySend(parts: Uint8Array[], tag: number): boolean {
    if (this.hasEnded) return false
    try {
      return this.connection.trySend(parts.length === 1 ? parts[0] : parts, tag)
    } catch (error) {
      this.#handleFailure(error)
      return false
    }
  }

  send(parts: Uint8Array[], tag: number, done: () => void): void {
    this.#follow(this.connection.send(parts.length === 1 ? parts[0] : parts, tag), done)
  }

  sendZeroCopy(parts: Uint8Array[], tag: number, done: () => void): void {
    this.#follow(this.connection.sendZeroCopy(parts, { tag }), done)
  }

  #follow(sending: Promise<void>, done: () => void): void {
    sending.then(done, (error) => {
      this.#handleFailure(error)
      done()
    })
  }

  /**
   * A failed send ends the connection, or a frame would be missing. If the peer has closed, it is ending already. Either
   * way, the messages that have arrived are still handed over.
   */
  #handleFailure(error: unknown): void {
    this.hasEnded = true
    const isClosed = error instanceof WeftError && error.code === 'ERR_CLOSED'
    if (!isClosed) queueMicrotask(() => this.#state.fail(error))
  }

  checkEnded(): void {
    const time = now()
    if (time - this.#checkedAt < CHECK_INTERVAL_MS) return
    this.#checkedAt = time
    this.hasEnded ||= !this.#state.isLiveAfterPolling()
  }

  measureProgress(): LinkProgress {
    return this.#state.measureProgress()
  }

  get hasUnread(): boolean {
    return this.#state.receiver.hasUnread
  }

  cork(): void {
    this.#state.sender.pageWriter.cork()
  }

  isRegion(view: Uint8Array): boolean {
    return regionOf(view) !== undefined
  }

  allocate(length: number): Buffer {
    const memory = Buffer.allocUnsafeSlow(length)
    native.preferHugePages(memory)
    return memory
  }

  soon(action: () => void): void {
    this.#driver.soon(action)
  }

  pause(): Promise<void> | undefined {
    return this.#pacer.pause()
  }

  yieldToPromises(): void {
    this.connection.pause()
    queueMicrotask(() => this.connection.resume())
  }

  /** A close from inside a 'message' listener would drop the messages that have yet to be handled. */
  close(): void {
    queueMicrotask(() => this.connection.close({ timeoutMs: Infinity }).catch(nothing))
  }

  destroy(reason: Error): void {
    this.connection.destroy(reason)
  }
}
