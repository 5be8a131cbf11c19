// A connection and the clock, as the rules of calls and topics see them.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import { nothing } from '../common/deadline'
import { WeftError } from '../common/errors'
import { afterAnyTime, now } from '../common/timers'
import type { Address } from '../common/types'
import type { Clock, Link } from '../frames/link'
import type { Multiplexer } from '../frames/multiplexer'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import { native } from '../runtime/native'

/** Its timers keep no process alive. Whatever waits for one does. */
export const CLOCK: Clock = { now, after: (ms, action) => afterAnyTime(ms, action, false) }

export class ConnectionLink implements Link {
  readonly remoteAddress: Address
  readonly connection: Connection
  readonly state: ConnectionState
  isInOutage = false
  readonly #driver: Driver

  constructor(driver: Driver, connection: Connection, state: ConnectionState) {
    this.#driver = driver
    this.connection = connection
    this.state = state
    this.remoteAddress = connection.remoteAddress
  }

  /** The connection keeps no process alive: the pattern's end does. */
  start(multiplexer: Multiplexer): void {
    this.connection.unref()
    this.connection.on('message', (data, tag) => multiplexer.handleMessage(data, tag))
    // A peer that has closed has no use for the last frames of this end, so their loss is no failure.
    this.connection.on('close', ({ error }) => multiplexer.handleClose(this.state.hasPeerEnded ? undefined : error))
    this.connection.on('rail', () => {
      this.isInOutage = this.connection.stats().rails.every(({ up }) => !up)
    })
    this.state.handOut()
  }

  trySend(parts: Uint8Array[], tag: number): boolean {
    try {
      return this.connection.trySend(parts.length === 1 ? parts[0] : parts, tag)
    } catch (error) {
      this.#handleFailure(error)
      return true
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

  /** No frame may be missing from a connection that goes on. One that the peer has closed is left to finish. */
  #handleFailure(error: unknown): void {
    if (!(error instanceof WeftError && error.code === 'ERR_CLOSED')) this.destroy(error as Error)
  }

  get hasUnread(): boolean {
    return this.state.receiver.hasUnread
  }

  cork(): void {
    this.state.sender.pageWriter.cork()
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

  yieldToPromises(): void {
    this.connection.pause()
    queueMicrotask(() => this.connection.resume())
  }

  /** A close from inside a 'message' listener would drop the messages that have yet to be handled. */
  close(): void {
    queueMicrotask(() => this.connection.close().catch(nothing))
  }

  destroy(reason: Error): void {
    this.connection.destroy(reason)
  }
}
