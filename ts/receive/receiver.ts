// Gives each message to the oldest matching call or iterator, else to the 'message' listeners, else lets it wait.
import type { AsyncResource } from 'node:async_hooks'
import { EventEmitter } from 'node:events'
import type { Description } from '../binding'
import { copyOf } from '../common/buffers'
import { timedOut, watchDeadline } from '../common/deadline'
import { emitIn, emitSafely } from '../common/emitters'
import { errorAt, typeError } from '../common/errors'
import { markObserved } from '../common/promises'
import type { Address, Deadline, Message } from '../common/types'
import type { Driver } from '../runtime/driver'
import { Backlog, type Unread } from './backlog'
import { ANY_TAG, DeadlockWatch } from './deadlock'
import { DeliveryReader, type HasSoleListener, SOLE_LISTENER } from './delivery-reader'
import { Discards } from './discards'
import { Placement } from './placement'
import { type Waiter, Waiters } from './waiters'

const PLAIN_EMIT = EventEmitter.prototype.emit

function fits(length: number, { target }: Waiter): boolean {
  return !target || length <= target.length
}

export class Receiver {
  /** Open iterators. They count as readers between their steps too. */
  iterators = 0
  isInListener = false
  /** Called when the listeners have had all that they will get. */
  onDrained: (() => void) | undefined
  /** Called when they have had all that they get for now. */
  onIdle: (() => void) | undefined
  readonly #driver: Driver
  readonly #address: Address
  readonly #emitter: EventEmitter & HasSoleListener
  readonly #context: AsyncResource
  readonly #destroy: (reason: Error) => void
  readonly #deliveries: DeliveryReader
  readonly #backlog = new Backlog()
  readonly #waiters = new Waiters()
  readonly #discards = new Discards()
  readonly #placement: Placement
  /** Once no more messages will come: what a call for one fails with, and whether that is a proper end. */
  #end: { error: Error; isProper: boolean } | undefined
  /** How many there are. `listenerCount` would look them up by name for each message. */
  #listeners = 0
  /** The `emit` that does nothing but call listeners, so that a sole one may be called without it. */
  readonly #plainEmit = EventEmitter.captureRejections ? undefined : PLAIN_EMIT
  #isPaused = false
  #isDispatching = false
  #willDispatch = false
  readonly #deadlock = new DeadlockWatch(
    () => this.#takenFromBacklog + this.#deliveries.count,
    () => this.#isStuck(),
    (tag) => this.#backlog.has(tag),
    () => this.#failDeadlocked(),
  )
  #takenFromBacklog = 0

  constructor(
    driver: Driver,
    id: number,
    { remoteAddress, receives, window }: Description,
    emitter: EventEmitter,
    context: AsyncResource,
    destroy: (reason: Error) => void,
  ) {
    this.#destroy = destroy
    this.#driver = driver
    this.#context = context
    this.#address = remoteAddress
    this.#emitter = Object.defineProperty(emitter, SOLE_LISTENER, { writable: true }) as EventEmitter & HasSoleListener
    this.#deliveries = new DeliveryReader(driver, id, window)
    this.#placement = new Placement(driver, id)
    if (!receives) {
      this.#end = {
        error: errorAt(remoteAddress, 'ERR_CAPABILITY', 'this end is send-only, or the peer is receive-only'),
        isProper: false,
      }
    }
  }

  /** The calls and discards that a message must be shown to before it goes to anyone else. */
  get #claims(): number {
    return this.#waiters.size + this.#discards.size
  }

  /** The next message, if it is at hand and no earlier call wants it. */
  takeAtHand(): Message | undefined {
    const deliveries = this.#deliveries
    if (!deliveries.isInBatch || this.#claims + this.#backlog.size + this.#placement.named.size > 0) return undefined
    const mustYield = deliveries.mustYield()
    if (mustYield) return undefined
    const data = deliveries.next() as Buffer
    deliveries.consume(deliveries.charge)
    this.#deadlock.handleCall()
    this.#deadlock.handleRead(ANY_TAG)
    return { data, tag: deliveries.tag }
  }

  wait(waiter: Waiter, deadline: Deadline): void {
    deadline.signal?.throwIfAborted()
    this.#deliveries.interrupt()
    this.#waiters.add(waiter)
    // The engine's notice may be waiting for this thread's next poll.
    this.#deliveries.isReadable ||= deadline.timeoutMs === 0 || waiter.wantsAll === true
    this.#deadlock.handleCall()
    if (this.#isNextForBacklog(waiter)) this.#giveFromBacklog(waiter.tag, waiter)
    else this.dispatch(deadline.timeoutMs === 0, true)
    if (!waiter.entry?.isQueued) return
    if (deadline.timeoutMs === 0) this.withdraw(waiter, timedOut(this.#address, 'receive', 0))
    else
      waiter.stopWatching = watchDeadline(deadline, this.#address, 'receive', (reason) => this.withdraw(waiter, reason))
  }

  /** A call whose message may be arriving in its memory is past withdrawing. */
  withdraw(waiter: Waiter, reason: unknown): void {
    if (!waiter.entry?.isQueued) return
    this.#placement.withdraw()
    if (this.#placement.isNamed(waiter)) return
    this.#waiters.remove(waiter)
    waiter.fail(reason)
    this.dispatchSoon()
  }

  discard(tag: number): void {
    this.#deliveries.interrupt()
    if (this.#backlog.has(tag)) {
      this.#takenFromBacklog++
      this.#deliveries.consume(this.#backlog.take(tag).charge)
    } else {
      this.#discards.add(tag, this.#address)
    }
    this.dispatchSoon()
  }

  handleReadable(): void {
    const deliveries = this.#deliveries
    deliveries.isReadable = true
    // Most polls bring one batch for the listeners, and need nothing of `dispatch`.
    const isForListeners =
      this.#claims + this.#backlog.size === 0 && !this.#end && !this.#isDispatching && this.#canEmit
    if (isForListeners) deliveries.fetch()
    if (isForListeners && deliveries.hasNext) {
      this.#isDispatching = true
      this.#emitBatch()
      this.#isDispatching = false
      if (deliveries.isEmpty && this.#claims === 0) return
    }
    this.dispatch()
  }

  setPaused(isPaused: boolean): void {
    this.#isPaused = isPaused
    this.#deliveries.interrupt()
    if (!isPaused) this.dispatchSoon()
  }

  handleListeners(): void {
    this.#deliveries.interrupt()
    const listeners = this.#emitter.rawListeners('message') as HasSoleListener[typeof SOLE_LISTENER][]
    this.#listeners = listeners.length
    this.#emitter[SOLE_LISTENER] = listeners[0]
    this.dispatchSoon()
  }

  /** Listeners are never called from inside the call that adds or resumes them. */
  dispatchSoon(): void {
    if (this.#willDispatch) return
    this.#willDispatch = true
    this.#driver.soon(() => {
      this.#willDispatch = false
      this.dispatch()
    })
  }

  get #canEmit(): boolean {
    return !this.#isPaused && this.iterators === 0 && this.#listeners > 0
  }

  /**
   * Hands out what there is demand for. Unless it `isUrgent`, it yields to the event loop in between. Inside a user's
   * call, `isInCall` keeps listeners for later.
   */
  dispatch(isUrgent = false, isInCall = false): void {
    if (this.#isDispatching) return
    this.#isDispatching = true
    const deliveries = this.#deliveries
    const waiters = this.#waiters
    let hasYielded = false
    for (let batches = isInCall ? 1 : 0; ; ) {
      const emits = !isInCall && this.#canEmit
      const tag = this.#placement.isStale ? undefined : this.#backlog.oldestTag
      if (tag !== undefined && (waiters.untagged.size > 0 || emits)) {
        this.#giveFromBacklog(tag, waiters.oldestFor(tag))
        // Tagged calls that stood behind the last untagged one may have their messages waiting.
        if (waiters.untagged.size === 0 && waiters.hasTagged) this.#serveTagged()
        continue
      }
      if (this.#claims === 0 && !emits && !this.#placement.isStale) break
      if (!deliveries.isEmpty && !isUrgent) {
        hasYielded = deliveries.isInBatch ? deliveries.mustYield() : batches++ > 0 && this.#driver.shouldYield()
        if (hasYielded) break
      }
      deliveries.fetch()
      if (!deliveries.hasNext) break
      if (this.#claims + this.#placement.named.size === 0) this.#emitBatch()
      else this.#route(emits)
    }
    this.#isDispatching = false
    // A call that has to wait for the event loop is pending all the same, so its message may be placed meanwhile.
    if (hasYielded) this.#nameTargets()
    if (hasYielded || (isInCall && this.#canEmit && this.hasUnread)) this.dispatchSoon()
    else this.#handleStillWaiting()
    if (this.onIdle && !isInCall && !hasYielded) {
      if (!this.hasUnread || this.iterators > 0 || this.#listeners === 0) this.onDrained?.()
      this.onIdle()
    }
  }

  /** A message has been fetched, and nobody but the listeners wants any. */
  #emitBatch(): void {
    this.#context.runInAsyncScope(this.#emitEach, this)
  }

  #emitEach(): void {
    const deliveries = this.#deliveries
    const emitter = this.#emitter
    this.isInListener = true
    do {
      const isDirect = deliveries.isInBatch && this.#listeners === 1 && emitter.emit === this.#plainEmit
      const hasCalled = isDirect ? deliveries.callEach(emitter) : false
      if (hasCalled) continue
      const data = deliveries.next()
      deliveries.consume(deliveries.charge)
      emitSafely(emitter, 'message', data, deliveries.tag)
    } while (this.#canKeepEmitting && !deliveries.mustYield())
    this.isInListener = false
  }

  get #canKeepEmitting(): boolean {
    return this.#deliveries.isInBatch && this.#claims === 0 && this.#canEmit
  }

  /** Finds the message that has been fetched a reader. */
  #route(emits: boolean): void {
    const data = this.#deliveries.next()
    const { tag, charge, length, count } = this.#deliveries
    const wasStale = this.#placement.isStale
    const owner = this.#placement.handleArrival(count - 1)
    if (!data && owner?.target?.length === 0) {
      this.#handleLostTarget(owner, charge)
      return
    }
    const isDiscarded = this.#discards.take(tag)
    if (isDiscarded) {
      this.#deliveries.consume(charge)
      // The other targets were named for messages that now belong to the calls before theirs.
      this.#placement.withdraw()
      if (wasStale && !this.#placement.isStale) this.#serveTagged()
      return
    }
    const placed = data ? undefined : owner?.target?.subarray(0, length)
    const waiter = wasStale ? undefined : this.#waiters.oldestFor(tag)
    if (placed && waiter && waiter === owner) {
      this.#waiters.remove(waiter)
      this.#deliveries.consume(charge)
      this.#deadlock.handleRead(ANY_TAG)
      waiter.take(placed, tag)
      return
    }
    const message = { data: data ?? copyOf(placed ?? new Uint8Array()), tag, charge }
    if (waiter && !fits(message.data.length, waiter)) {
      this.#failTooSmall(waiter, message.data.length)
    } else if (!wasStale && (waiter || emits)) {
      this.#give(message, waiter)
      return
    }
    this.#backlog.push(message)
    if ((waiter || wasStale) && !this.#placement.isStale) this.#serveTagged()
  }

  /** The message is in memory that JavaScript can no longer see. A connection with a gap must not go on. */
  #handleLostTarget(waiter: Waiter, charge: number): void {
    const error = typeError('the target was detached while its message was arriving')
    this.#deliveries.consume(charge)
    this.#waiters.remove(waiter)
    waiter.fail(error)
    this.#destroy(error)
  }

  #isNextForBacklog(waiter: Waiter): waiter is Waiter & { tag: number } {
    return waiter.tag !== undefined && this.#backlog.has(waiter.tag) && this.#waiters.oldestFor(waiter.tag) === waiter
  }

  /** For messages that went to the backlog without being shown to every waiter. */
  #serveTagged(): void {
    for (const waiter of this.#waiters.all())
      if (this.#isNextForBacklog(waiter)) this.#giveFromBacklog(waiter.tag, waiter)
  }

  #giveFromBacklog(tag: number, waiter: Waiter | undefined): void {
    this.#takenFromBacklog++
    const length = this.#backlog.lengthOf(tag)
    if (waiter && !fits(length, waiter)) {
      this.#failTooSmall(waiter, length)
      this.#serveTagged()
    } else {
      this.#give(this.#backlog.take(tag), waiter)
    }
  }

  /** The message stays unread. */
  #failTooSmall(waiter: Waiter, length: number): void {
    this.#waiters.remove(waiter)
    this.#placement.withdraw()
    const why = `the next message has ${length} bytes, and the target ${waiter.target?.length}`
    waiter.fail(errorAt(this.#address, 'EMSGSIZE', why))
  }

  /** With no waiter, it goes to the listeners. */
  #give({ data, tag, charge }: Unread, waiter: Waiter | undefined): void {
    this.#deliveries.consume(charge)
    if (!waiter) {
      this.#emit(data, tag)
      return
    }
    this.#waiters.remove(waiter)
    this.#deadlock.handleRead(waiter.tag ?? ANY_TAG)
    if (waiter.target && data.length > 0) waiter.target.set(data)
    waiter.take(data, tag)
  }

  #emit(data: Buffer, tag: number): void {
    this.isInListener = true
    emitIn(this.#context, this.#emitter, 'message', data, tag)
    this.isInListener = false
  }

  /** Everything that waits, for a `receiveMany` that has got its first message. */
  takeRest(messages: Message[]): void {
    const deliveries = this.#deliveries
    for (let tag = this.#backlog.oldestTag; tag !== undefined; tag = this.#backlog.oldestTag) {
      const { data, charge } = this.#backlog.take(tag)
      deliveries.consume(charge)
      messages.push({ data, tag })
    }
    // Window is given back only at the end, or a fast sender would keep this going.
    let charge = 0
    while (this.#placement.named.size === 0) {
      deliveries.fetch()
      if (!deliveries.hasNext) break
      const message = { data: deliveries.next() as Buffer, tag: deliveries.tag }
      const isDiscarded = this.#discards.take(message.tag)
      if (!isDiscarded) messages.push(message)
      charge += deliveries.charge
    }
    deliveries.consume(charge)
  }

  get willReportFailure(): boolean {
    return this.iterators + this.#waiters.size > 0 && !this.#end?.isProper
  }

  /** Of the messages that have left the engine. */
  get unreadBytes(): number {
    return this.#backlog.bytes + this.#deliveries.unreadBytes
  }

  /** As `DeliveryReader.arrivedAt`. */
  get arrivedAt(): number {
    return this.#deliveries.arrivedAt
  }

  get hasUnread(): boolean {
    return this.#backlog.size > 0 || !this.#deliveries.isEmpty
  }

  /** Deals with the calls that are still waiting, when there is nothing to give them. */
  #handleStillWaiting(): void {
    const waiters = this.#waiters
    if (this.#end && this.#deliveries.isEmpty) {
      if (this.#placement.isStale) {
        this.#placement.named.clear()
        this.#placement.isStale = false
        this.#serveTagged()
        this.dispatch()
      }
      const { error, isProper } = this.#end
      for (const waiter of waiters.size > 0 ? waiters.all() : []) {
        waiters.remove(waiter)
        if (isProper && waiter.finish) waiter.finish()
        else waiter.fail(markObserved(error))
      }
    } else {
      this.#nameTargets()
    }
    if (this.#deliveries.isPeerBlocked) this.#deadlock.start()
  }

  #nameTargets(): void {
    if (this.#waiters.untagged.size > 0 && !this.#end && !this.#placement.isStale)
      this.#placement.nameTargets(this.#waiters, this.#deliveries.count)
  }

  #isStuck(): boolean {
    return (
      this.#deliveries.isPeerBlocked &&
      this.#waiters.hasTagged &&
      this.#waiters.untagged.size + this.iterators === 0 &&
      this.#backlog.size > 0 &&
      !this.#canEmit
    )
  }

  #failDeadlocked(): void {
    for (const waiter of this.#waiters.all()) {
      const why = `no message with tag ${waiter.tag} can come: ${this.#backlog.size} with other tags fill the window, and nothing reads them`
      this.withdraw(waiter, errorAt(this.#address, 'ERR_WOULD_DEADLOCK', why))
    }
  }

  setPeerBlocked(isBlocked: boolean): void {
    this.#deliveries.isPeerBlocked = isBlocked
    if (!isBlocked) return
    this.#deliveries.giveBack()
    this.dispatch()
  }

  /** No message will come beyond those that have arrived. The first reason stands. */
  end(error: Error, isProper: boolean): void {
    this.#end ??= { error, isProper }
    this.#deadlock.stop()
    this.#deliveries.isPeerBlocked = false
  }

  /** Call this before the engine forgets the connection. */
  close(): void {
    this.#deliveries.close()
    this.#placement.isClosed = true
  }
}
