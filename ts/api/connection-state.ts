// A connection from its opening to its close: passes on the engine's notices, and decides how it ended.
import { AsyncResource } from 'node:async_hooks'
import type { EventEmitter } from 'node:events'
import type { Description } from '../binding'
import { nothing, timedOut, watch } from '../common/deadline'
import { emitIn } from '../common/emitters'
import { errorAt, errorOf, WeftError } from '../common/errors'
import { markObserved, sendSettlers, settlers, warnUnlessObserved } from '../common/promises'
import type { CloseInfo, ConnectionStats, Deadline } from '../common/types'
import { RemoteMemory } from '../memory/remote'
import { Receiver } from '../receive/receiver'
import type { Driver, Subject } from '../runtime/driver'
import { Hold } from '../runtime/keep-alive'
import { watchOrStall } from '../runtime/stall'
import { IDLE, READABLE, REMOTE, STATUS, type Status, WRITABLE } from '../runtime/status'
import { Sender } from '../send/sender'

export class Lifetime implements Subject {
  readonly description: Description
  readonly sender: Sender
  readonly receiver: Receiver
  /** This end closed before the peer was seen to end, so the peer may have had more to say. */
  isPeerCutShort = false
  /** Set once it has closed. */
  info: CloseInfo | undefined
  /** For its listener, mesh and manager, whose interest does not count as observing a failure. */
  readonly onClosed: ((info: CloseInfo) => void)[] = []
  readonly #driver: Driver
  readonly #id: number
  readonly #emitter: EventEmitter
  /** That of the call that dialled it or that opened its listener. */
  readonly #context = new AsyncResource('WeftnetConnection')
  readonly #closed = settlers<CloseInfo>()
  readonly #ended = settlers<void>()
  readonly #hold: Hold
  #remote: RemoteMemory | undefined
  #lastStats: ConnectionStats | undefined
  #wantsRef = true
  #isHandedOut = false
  #isObserved = false
  #isClosingHere = false
  #hasCloseExpired = false
  #isEndAcknowledged = false
  #destroyed: { error: WeftError; hasReason: boolean } | undefined
  #sentBeforeExit = 0

  constructor(driver: Driver, id: number, emitter: EventEmitter) {
    this.#driver = driver
    this.#id = id
    this.#emitter = emitter
    this.#hold = new Hold(driver)
    this.description = driver.core.describe(id)
    this.sender = new Sender(driver, id, this.description, (reason) => this.destroy(reason))
    this.receiver = new Receiver(driver, id, this.description, emitter, this.#context, (reason) => this.destroy(reason))
    driver.connections.set(id, this)
    driver.track()
    // Notices that came before this have gone unheard.
    driver.soon(() => this.notice(READABLE | STATUS))
  }

  /** Until a user has it, it emits nothing and does not keep the process alive. */
  handOut(): void {
    this.#isHandedOut = true
    this.setRef(this.#wantsRef)
    if (this.info) this.#announce(this.info)
  }

  setRef(wantsRef: boolean): void {
    this.#wantsRef = wantsRef
    this.#hold.set(wantsRef && this.#isHandedOut && !this.info)
  }

  notice(bits: number): void {
    if (bits & READABLE && !this.info) this.receiver.handleReadable()
    if (bits & WRITABLE && !this.info) this.sender.pump()
    if (bits & STATUS && !this.info) this.#handleStatus(this.#driver.status(this.#id))
    if (bits & REMOTE && !this.info) this.#remote?.handleNotice()
    if (bits & IDLE && !this.info) this.#trim()
  }

  #trim(): void {
    this.#driver.core.trim(this.#id)
    this.#driver.poke()
  }

  #handleStatus(status: Status): void {
    this.sender.handleStatus(status)
    if (status.endAcknowledged) {
      this.#isEndAcknowledged = true
      this.#ended.resolve()
    }
    if (status.peerEnded) {
      const why = this.#isClosingHere ? 'the connection is closed' : 'the peer has ended, and sends no more messages'
      this.receiver.end(errorAt(this.description.remoteAddress, 'ERR_CLOSED', why), true)
    }
    if (status.closed) this.#finish(status)
    else if (status.peerEnded) this.receiver.handleReadable()
    else this.receiver.setPeerBlocked(status.peerBlocked)
  }

  #finish({ acknowledged }: Status): void {
    const { core } = this.#driver
    const { remoteAddress } = this.description
    const failure = core.failure(this.#id)
    const refusal = this.sender.hasUnsent()
      ? errorAt(remoteAddress, 'ERR_CLOSED', 'the peer has closed the connection, and takes no more messages')
      : undefined
    // A destroy that came after a failure, or after a goodbye, changes nothing.
    const own = failure?.code === 'ERR_CLOSED' ? this.#destroyed : undefined
    const error = (own?.error ?? (failure && errorOf(failure)) ?? this.sender.findRefusal() ?? refusal) as
      | WeftError
      | undefined
    const closedWith = error ?? errorAt(remoteAddress, 'ERR_CLOSED', 'the connection is closed')
    if (!own) this.#destroyed = undefined
    if (own || this.#hasObserver()) markObserved(error)

    this.#lastStats = core.stats(this.#id)
    this.info = { ...(error && { error }), messagesAcknowledged: acknowledged, pendingKeys: this.sender.pendingKeys }
    this.receiver.close()
    this.receiver.end(closedWith, !failure || own?.hasReason === false)
    this.sender.close(closedWith, !error)
    this.#remote?.handleNotice(closedWith)
    core.release(this.#id)
    this.#driver.connections.delete(this.#id)
    this.#driver.track()
    this.#driver.poke()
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
    this.receiver.pumpSoon()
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
      const late = settlers<void>()
      const stopWatching = watch(deadline, this.description.remoteAddress, 'end', late.reject)
      this.#driver.hold()
      await Promise.race([this.#ended.promise, late.promise]).finally(() => {
        stopWatching()
        this.#driver.release()
      })
    }
    const refusal = this.sender.findRefusal()
    if (refusal) throw markObserved(refusal)
    if (!this.#isEndAcknowledged) this.#throwIfFailed()
  }

  /** Like a send, it need not be awaited. */
  close(deadline: Deadline): Promise<void> {
    const { promise, resolve, reject } = sendSettlers()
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
    const stopWatching = this.#watchOrStall(deadline, 'close', expire)
    this.#driver.hold()
    this.onClosed.push((info) => {
      stopWatching()
      this.#driver.release()
      // A close that something else cuts short has not delivered everything.
      if (info.error) reject(info.error)
      else if (this.#isHandedOut) void this.#closed.promise.then(() => resolve())
      else resolve()
    })
    this.#driver.core.stopReading(this.#id)
    this.sender.end()
    this.#driver.poke()
    if (deadline.timeoutMs === 0) expire(timedOut(this.description.remoteAddress, 'close', 0))
    return promise
  }

  #watchOrStall(deadline: Deadline, doing: string, expire: (reason: unknown) => void): () => void {
    return watchOrStall(this.#driver, this.#id, deadline, this.description.remoteAddress, doing, expire)
  }

  #beginClosing(): void {
    if (!this.#isClosingHere && !this.info) this.isPeerCutShort = !this.#driver.status(this.#id).peerEnded
    this.#isClosingHere = true
    if (this.receiver.isInListener) this.receiver.setPaused(true)
    if (this.info) this.receiver.pumpSoon()
  }

  destroy(reason: unknown): void {
    this.#beginClosing()
    if (this.info || this.#destroyed) return
    const why = `the connection was destroyed${reason instanceof Error ? `: ${reason.message}` : ''}`
    const error =
      reason instanceof WeftError
        ? reason
        : errorAt(this.description.remoteAddress, 'ERR_CLOSED', why, reason === undefined ? {} : { cause: reason })
    this.#destroyed = { error, hasReason: reason !== undefined }
    this.#driver.core.destroy(this.#id)
    this.#handleStatus(this.#driver.status(this.#id))
  }

  /** A connection that does not keep the process alive still gets to deliver what it has sent. */
  beforeExit(): void {
    const { messagesSent, messagesAcknowledged } = this.stats()
    if (messagesSent <= Math.max(messagesAcknowledged, this.#sentBeforeExit)) return
    this.#sentBeforeExit = messagesSent
    const stall = new AbortController()
    const stopWatching = this.#watchOrStall({}, 'flush', (reason) => stall.abort(reason))
    this.sender
      .flush({ signal: stall.signal })
      .catch((error) => warnUnlessObserved(error, () => false))
      .finally(stopWatching)
  }

  remoteMemory(): RemoteMemory {
    const { remoteAddress } = this.description
    if (this.info)
      throw markObserved(this.info.error ?? errorAt(remoteAddress, 'ERR_CLOSED', 'the connection is closed'))
    this.#remote ??= new RemoteMemory(this.#driver, this.#id, remoteAddress, (reason) => this.destroy(reason))
    return this.#remote
  }

  availableBuffers(fewest: boolean): number {
    return this.info ? 0 : this.#driver.core.availableBuffers(this.#id, fewest)
  }

  stats(): ConnectionStats {
    return structuredClone(this.#lastStats) ?? this.#driver.core.stats(this.#id)
  }
}

/** Closes connections together. Only the deadline fails it: each connection reports its own failure. */
export async function closeAll(lives: Iterable<Lifetime>, deadline: Deadline): Promise<void> {
  const isLate = (error: unknown) =>
    (deadline.signal?.aborted && error === deadline.signal.reason) || (error as WeftError).code === 'ETIMEDOUT'
  const closing = [...lives].map((life) =>
    life.close(deadline).then(nothing, (error: unknown) => isLate(error) && { error }),
  )
  const late = (await Promise.all(closing)).find((outcome) => outcome)
  if (late) throw late.error
}
