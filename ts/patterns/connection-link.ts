// A connection, as the rules of calls and topics see it.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import type { Body } from '../channels/body'
import type { Link, LinkProgress } from '../channels/link'
import type { Multiplexer } from '../channels/multiplexer'
import { detached, type Outbox } from '../channels/outbox'
import { nothing } from '../common/deadline'
import { WeftError } from '../common/errors'
import { now } from '../common/timers'
import type { Address } from '../common/types'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import type { Pacer } from '../runtime/pacer'
import type { PageWriter } from '../send/page-writer'
import { BurstSplitter } from './burst-splitter'
import { LentFeed } from './lent-feed'
import { NativeStager } from './stager'

/** Asking the network costs several system calls, so a busy connection does it only this often. */
const CHECK_INTERVAL_MS = 50

const streamOf = (channel: number): number => channel + 1

export class ConnectionLink implements Link {
  readonly remoteAddress: Address
  readonly connection: Connection
  readonly stager: NativeStager
  readonly sharesMemory: boolean
  isInOutage = false
  hasEnded = false
  readonly #state: ConnectionState
  readonly #pageWriter: PageWriter
  readonly #driver: Driver
  readonly #pacer: Pacer
  readonly #keepAlive: KeepAlive
  readonly #splitter = new BurstSplitter()
  /** By ticket. */
  readonly #feeds = new Map<number, LentFeed>()
  /** Once a frame has been refused, no later frame may leave. */
  #firstRefused = Infinity
  #checkedAt = 0

  /**
   * The links of one server or client share a pacer, so that together they keep the event loop for only a moment. The links
   * of a publisher also share a stager.
   */
  constructor(driver: Driver, pacer: Pacer, connection: Connection, state: ConnectionState, stager?: NativeStager) {
    this.#driver = driver
    this.#pacer = pacer
    this.#keepAlive = new KeepAlive(driver)
    this.connection = connection
    this.#state = state
    this.#pageWriter = state.sender.pageWriter
    this.remoteAddress = connection.remoteAddress
    this.sharesMemory = state.description.sharesMemory
    this.stager = stager ?? new NativeStager(driver)
    if (this.sharesMemory) this.stager.useFiles()
    if (!stager) state.onClosed.push(() => this.stager.free())
  }

  /** An idle connection keeps no process alive: the pattern's end does. */
  start(multiplexer: Multiplexer): void {
    this.connection.unref()
    this.#state.onStreamNews = () => this.#handleNews(multiplexer.outbox)
    this.connection.on('message', (data, tag) => {
      this.#splitter.noteArrival()
      multiplexer.handleMessage(data, tag)
    })
    // A peer that has closed has no use for the last frames of this end, so their loss is no failure.
    this.connection.on('close', ({ error }) => multiplexer.handleClose(this.#state.hasPeerEnded ? undefined : error))
    this.connection.on('rail', () => {
      this.isInOutage = this.connection.stats().rails.every(({ up }) => !up)
    })
    this.#state.handOut()
  }

  tryPack(tag: number, data: Uint8Array | Uint8Array[]): boolean {
    const isPacked = !this.hasEnded && this.#pageWriter.tryWrite(data, tag)
    if (this.#splitter.noteAnswer() && isPacked) this.#driver.sendPacked(this.#state.id)
    return isPacked
  }

  send(channel: number, tag: number, ticket: number, body: Body): boolean {
    try {
      if (!this.hasEnded) return this.#send(streamOf(channel), tag, ticket, body)
    } catch (error) {
      this.#handleFailure(error)
    }
    this.#firstRefused = Math.min(this.#firstRefused, ticket)
    return false
  }

  #send(stream: number, tag: number, ticket: number, body: Body): boolean {
    const { id } = this.#state
    if (body.isLarge) {
      const staged = body.lent.length === 0 ? body.stageIn(this.stager) : undefined
      this.#driver.update((core) => core.streams.sendLarge(id, stream, tag, ticket, body.length, staged))
      if (!staged) this.#feeds.set(ticket, new LentFeed(body))
    } else {
      const hasLeft = this.#driver.update((core) => core.streams.sendSmall(id, stream, tag, ticket, body.parts))
      if (hasLeft) return true
    }
    this.#keepAlive.set(true)
    return false
  }

  #handleNews(outbox: Outbox): void {
    const { done, starved } = this.#driver.core.streams.takeStreamNews(this.#state.id)
    if (this.#state.info) this.#handleClosed()
    for (const ticket of starved) this.#feed(ticket)
    for (const ticket of this.#feeds.size > 0 ? done : []) this.#feeds.delete(ticket)
    if (done.length > 0) outbox.handleSent(done)
    this.#keepAlive.set(outbox.queuedBytes > 0 && !this.#state.info)
  }

  /** Every frame that has left is in the last news, so whatever is still queued afterwards never left. */
  #handleClosed(): void {
    this.hasEnded = true
    this.#firstRefused = 0
    this.#feeds.clear()
    this.connection.resume()
  }

  #feed(ticket: number): void {
    try {
      const pieces = this.#feeds.get(ticket)?.take()
      if (!pieces) throw detached()
      const regions = pieces.map((piece) => regionOf(piece)?.memory)
      this.#driver.update((core) => core.streams.supply(this.#state.id, ticket, this.stager.staging, regions, pieces))
    } catch (error) {
      this.#handleFailure(error)
    }
  }

  firstUnsent(channel: number): number {
    return this.#driver.core.streams.firstUnsent(this.#state.id, streamOf(channel)) ?? this.#firstRefused
  }

  withdraw(channel: number): number {
    return (
      this.#driver.update((core) => core.streams.cancelStream(this.#state.id, streamOf(channel))) ?? this.#firstRefused
    )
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
    // A cork does not outlast a pause.
    if (this.#pageWriter.isCorked) return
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

  get arrivedAt(): number {
    return this.#state.receiver.arrivedAt
  }

  cork(): void {
    this.#pageWriter.cork()
  }

  soon(action: () => void): void {
    this.#driver.soon(action)
  }

  pause(): Promise<void> | undefined {
    return this.#pacer.pause()
  }

  setPaused(isPaused: boolean): void {
    if (isPaused && !this.#state.info) this.connection.pause()
    else this.connection.resume()
  }

  /** A close from inside a 'message' listener would drop the messages that have yet to be handled. */
  close(): void {
    queueMicrotask(() => this.connection.close({ timeoutMs: Infinity }).catch(nothing))
  }

  destroy(reason: Error): void {
    this.connection.destroy(reason)
  }
}
