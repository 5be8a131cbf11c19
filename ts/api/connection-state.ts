// A connection from its opening to its close: passes on the engine's notices, and decides how it ended.
import { AsyncResource } from 'node:async_hooks'
import type { EventEmitter } from 'node:events'
import { type Description, Notice, type Progress } from '../binding'
import { nameOf } from '../common/address'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { RAIL } from '../common/diagnostics'
import { emitIn } from '../common/emitters'
import { endingAt, errorAt, errorOf, WeftError } from '../common/errors'
import { deferred, deferredSend, markObserved, warnUnlessObserved } from '../common/promises'
import type { CloseInfo, ConnectionStats, Deadline } from '../common/types'
import { Exposures } from '../memory/exposures'
import { Transfers } from '../memory/transfers'
import { Receiver } from '../receive/receiver'
import type { ConnectionHandler, Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { watchDeadlineOrStall } from '../runtime/stall'
import type { Status } from '../runtime/status'
import { Sender } from '../send/sender'

interface RemoteMemory {
  exposures: Exposures
  transfers: Transfers
}

export class ConnectionState implements ConnectionHandler {
  /** What the engine knows it by. */
  readonly id: number
  readonly description: Description
  readonly sender: Sender
  readonly receiver: Receiver
  /** This end closed before the peer was seen to end, so the peer may have had more to say. */
  isPeerCutShort = false
  /** All that the peer has sent has arrived. */
  hasPeerEnded = false
  /** Set once it has closed. */
  info: CloseInfo | undefined
  /** For its listener, mesh and manager, whose interest does not count as observing a failure. */
  readonly onClosed: ((info: CloseInfo) => void)[] = []
  /** For calls and topics. It is also called as the connection closes, before the engine forgets the connection. */
  onStreamNews = nothing
  readonly #driver: Driver
  readonly #emitter: EventEmitter
  /** That of the call that dialled it or that opened its listener. */
  readonly #context = new AsyncResource('WeftnetConnection')
  readonly #closed = deferred<CloseInfo>()
  readonly #ended = deferred<void>()
  readonly #keepAlive: KeepAlive
  #remote: RemoteMemory | undefined
  #lastStats: ReturnType<Driver['core']['connections']['stats']> | undefined
  #wantsRef = true
  #isHandedOut = false
  #isObserved = false
  #isClosingHere = false
  #hasCloseExpired = false
  #hasForeignRail = false
  #isEndAcknowledged = false
  #destroyed: { error: WeftError; hasReason: boolean } | undefined
  #sentBeforeExit = 0

  constructor(driver: Driver, id: number, emitter: EventEmitter) {
    this.#driver = driver
    this.id = id
    this.#emitter = emitter
    this.#keepAlive = new KeepAlive(driver)
    this.description = driver.core.connections.describe(id)
    this.sender = new Sender(driver, id, this.description, (reason) => this.destroy(reason))
    this.receiver = new Receiver(driver, id, this.description, emitter, this.#context, (reason) => this.destroy(reason))
    driver.addConnection(id, this)
    // Notices that came before this have gone unheard.
    driver.soon(() => this.handleNotices(Notice.Readable | Notice.Status | Notice.Rails))
  }

  /** Until a user has it, it emits nothing and does not keep the process alive. */
  handOut(): void {
    this.#isHandedOut = true
    this.setRef(this.#wantsRef)
    if (this.info) this.#announce(this.info)
  }

  setRef(wantsRef: boolean): void {
    this.#wantsRef = wantsRef
    this.#keepAlive.set(wantsRef && this.#isHandedOut && !this.info)
  }

  handleNotices(bits: number): void {
    if (bits & Notice.Rails && !this.info) this.#announceRails()
    if (bits & Notice.Streams && !this.info) this.onStreamNews()
    if (bits & Notice.Readable && !this.info) this.receiver.handleReadable()
    if (bits & Notice.Writable && !this.info) this.sender.sendQueued()
    if (bits & Notice.Status && !this.info) this.#handleStatus(this.#driver.status(this.id))
    if (bits & Notice.RemoteMemory && !this.info) this.#handleRemoteMemory()
    if (bits & Notice.Idle && !this.info) this.#driver.update((core) => core.connections.trim(this.id))
  }

  #handleRemoteMemory(closedWith?: Error): void {
    this.#remote?.transfers.handleNotice(closedWith)
    this.#remote?.exposures.handleNotice(closedWith !== undefined)
  }

  #announceRails(): void {
    const { core } = this.#driver
    if (!this.#hasForeignRail && core.connections.hasForeignRail(this.id)) this.#warnOfForeignRail()
    for (
      let change = core.connections.takeRailChange(this.id);
      change;
      change = core.connections.takeRailChange(this.id)
    ) {
      RAIL.publish({ connection: this.#emitter, ...change })
      if (this.#isHandedOut) emitIn(this.#context, this.#emitter, 'rail', change)
    }
  }

  #warnOfForeignRail(): void {
    this.#hasForeignRail = true
    const what = `the connection to ${nameOf(this.description.remoteAddress)} has an address that leads to a different listener`
    process.emitWarning(`${what}, which is not used: an array of addresses is the rails of one peer`, 'WeftWarning')
  }

  #handleStatus(status: Status): void {
    this.sender.handleStatus(status)
    if (status.endAcknowledged) {
      this.#isEndAcknowledged = true
      this.#ended.resolve()
    }
    if (status.peerEnded && !this.hasPeerEnded) {
      this.hasPeerEnded = true
      const why = this.#isClosingHere ? 'the connection is closed' : 'the peer has ended, and sends no more messages'
      this.receiver.end(endingAt(this.description.remoteAddress, why), true)
    }
    if (status.closed) this.#finish(status)
    else if (status.peerEnded) this.receiver.handleReadable()
    else this.receiver.setPeerBlocked(status.peerBlocked)
  }

  #finish({ acknowledged }: Status): void {
    const { core } = this.#driver
    const { remoteAddress } = this.description
    const failure = core.connections.failure(this.id)
    const sendError = this.sender.hasUnsent()
      ? errorAt(remoteAddress, 'ERR_CLOSED', 'the peer has closed the connection, and takes no more messages')
      : undefined
    // A destroy that came after a failure, or after a goodbye, changes nothing.
    const own = failure?.code === 'ERR_CLOSED' ? this.#destroyed : undefined
    const error = (own?.error ?? (failure && errorOf(failure)) ?? this.sender.checkSendError() ?? sendError) as
      | WeftError
      | undefined
    const closedWith = error ?? endingAt(remoteAddress, 'the connection is closed')
    if (!own) this.#destroyed = undefined
    if (own || this.#hasObserver()) markObserved(error)

    // The receiver is about to take all that is unread.
    this.#lastStats = { ...core.connections.stats(this.id), unreadBytes: 0 }
    this.info = { ...(error && { error }), messagesAcknowledged: acknowledged, pendingKeys: this.sender.pendingKeys }
    this.receiver.close()
    this.receiver.end(closedWith, !failure || own?.hasReason === false)
    this.sender.close(closedWith, !error)
    this.#handleRemoteMemory(closedWith)
    this.onStreamNews()
    this.#driver.releaseConnection(this.id)
    this.setRef(this.#wantsRef)
    this.#ended.resolve()
    for (const onClosed of this.onClosed) onClosed(this.info)
    if (this.#isHandedOut) this.#announce(this.info)
  }

  /** 'close' comes after the last 'message', so it waits for a paused listener, unless this end gave up on those. */
  #announce(info: CloseInfo): void {
    const announce = () => {
      this.receiver.onDrained = undefined
      if (this.#hasObserver()) markObserved(info.error)
      emitIn(this.#context, this.#emitter, 'close', info)
      this.#closed.resolve(info)
    }
    warnUnlessObserved(info.error, () => this.#hasObserver())
    this.receiver.onDrained = announce
    this.receiver.onIdle = () => {
      this.#closed.resolve(info)
      if (this.#isClosingHere && this.receiver.onDrained) announce()
    }
    this.receiver.dispatchSoon()
  }

  #hasObserver(): boolean {
    return this.#isObserved || this.receiver.willReportFailure || this.#emitter.listenerCount('close') > 0
  }

  observe(): Promise<CloseInfo> {
    this.#isObserved = true
    return this.#closed.promise
  }

  #throwIfFailed(): void {
    if (this.info?.error) throw markObserved(this.info.error)
  }

  async flush(deadline: Deadline): Promise<void> {
    this.#throwIfFailed()
    if (!this.info) await this.sender.flush(deadline).catch((error) => Promise.reject(markObserved(error)))
  }

  async end(deadline: Deadline): Promise<void> {
    deadline.signal?.throwIfAborted()
    if (!this.info) this.sender.end()
    if (!this.info && !this.#isEndAcknowledged) {
      const late = deferred<void>()
      const stopWatching = watchDeadline(deadline, this.description.remoteAddress, 'end', late.reject)
      this.#driver.ref()
      await Promise.race([this.#ended.promise, late.promise]).finally(() => {
        stopWatching()
        this.#driver.unref()
      })
    }
    const sendError = this.sender.checkSendError()
    if (sendError) throw markObserved(sendError)
    if (!this.#isEndAcknowledged) this.#throwIfFailed()
  }

  /** Like a send, it need not be awaited. */
  close(deadline: Deadline): Promise<void> {
    const { promise, resolve, reject } = deferredSend()
    // Cleanup code may close what it has destroyed. But a close that is tried again must not look like a success.
    const isGivenUp = this.#destroyed !== undefined && !this.#hasCloseExpired
    const settle = ({ error }: CloseInfo) => (error && !isGivenUp ? reject(error) : resolve())
    this.#beginClosing()
    if (this.info) {
      settle(this.info)
      return promise
    }
    const expire = (reason: unknown) => {
      this.#hasCloseExpired = true
      reject(reason)
      this.destroy(reason)
    }
    const stopWatching = this.#watchDeadlineOrStall(deadline, 'close', expire)
    this.#driver.ref()
    this.onClosed.push((info) => {
      stopWatching()
      this.#driver.unref()
      // A close that something else cuts short has not delivered everything.
      if (info.error) reject(info.error)
      else if (this.#isHandedOut) void this.#closed.promise.then(() => resolve())
      else resolve()
    })
    this.#driver.update((core) => core.connections.stopReading(this.id))
    this.sender.end()
    if (deadline.timeoutMs === 0) expire(timedOut(this.description.remoteAddress, 'close', 0))
    return promise
  }

  #watchDeadlineOrStall(deadline: Deadline, verb: string, expire: (reason: unknown) => void): () => void {
    return watchDeadlineOrStall(this.#driver, this.id, deadline, this.description.remoteAddress, verb, expire)
  }

  #beginClosing(): void {
    if (!this.#isClosingHere && !this.info) this.isPeerCutShort = !this.#driver.status(this.id).peerEnded
    this.#isClosingHere = true
    if (this.receiver.isInListener) this.receiver.setPaused(true)
    if (this.info) this.receiver.dispatchSoon()
  }

  destroy(reason: unknown): void {
    this.#beginClosing()
    this.fail(reason)
  }

  /** Ends the connection at once. Its listeners still get the messages that have arrived, which `destroy` does not promise. */
  fail(reason: unknown): void {
    if (this.info || this.#destroyed) return
    const why = `the connection was destroyed${reason instanceof Error ? `: ${reason.message}` : ''}`
    const error =
      reason instanceof WeftError
        ? reason
        : errorAt(this.description.remoteAddress, 'ERR_CLOSED', why, reason === undefined ? {} : { cause: reason })
    this.#destroyed = { error, hasReason: reason !== undefined }
    this.#driver.update((core) => core.connections.destroy(this.id))
    this.#handleStatus(this.#driver.status(this.id))
  }

  /** A connection that does not keep the process alive still gets to deliver what it has sent. */
  beforeExit(): void {
    const { messagesSent, messagesAcknowledged } = this.stats()
    if (messagesSent <= Math.max(messagesAcknowledged, this.#sentBeforeExit)) return
    this.#sentBeforeExit = messagesSent
    const stall = new AbortController()
    const stopWatching = this.#watchDeadlineOrStall({}, 'flush', (reason) => stall.abort(reason))
    this.sender
      .flush({ signal: stall.signal })
      .catch((error) => warnUnlessObserved(error, () => false))
      .finally(stopWatching)
  }

  remoteMemory(): RemoteMemory {
    const { remoteAddress } = this.description
    if (this.info)
      throw markObserved(this.info.error ?? errorAt(remoteAddress, 'ERR_CLOSED', 'the connection is closed'))
    this.#remote ??= {
      exposures: new Exposures(this.#driver, this.id, remoteAddress, (reason) => this.destroy(reason)),
      transfers: new Transfers(this.#driver, this.id, remoteAddress, this.sender, (reason) => this.destroy(reason)),
    }
    return this.#remote
  }

  /** Takes what has reached this host first, so it knows of a peer that went away while this process was frozen. */
  isLiveAfterPolling(): boolean {
    return !this.info && this.#driver.update((core) => core.connections.isLiveAfterPolling(this.id))
  }

  measureProgress(): Progress {
    return this.#driver.core.connections.progress(this.id)
  }

  availableBuffers(fewest: boolean): number {
    return this.info ? 0 : this.#driver.update((core) => core.buffers.availableBuffers(this.id, fewest))
  }

  stats(): ConnectionStats {
    const stats = structuredClone(this.#lastStats) ?? this.#driver.core.connections.stats(this.id)
    return { ...stats, unreadBytes: stats.unreadBytes + this.receiver.unreadBytes, waitingFor: stats.waitingFor }
  }
}

/** Closes connections together. Only the deadline fails it: each connection reports its own failure. */
export async function closeAll(states: Iterable<ConnectionState>, deadline: Deadline): Promise<void> {
  const isLate = (error: unknown) =>
    (deadline.signal?.aborted && error === deadline.signal.reason) || (error as WeftError).code === 'ETIMEDOUT'
  const closing = [...states].map((state) =>
    state.close(deadline).then(nothing, (error: unknown) => isLate(error) && { error }),
  )
  const late = (await Promise.all(closing)).find((outcome) => outcome)
  if (late) throw late.error
}
