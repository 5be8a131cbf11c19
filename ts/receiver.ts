// Gives each message to the oldest matching call or iterator, else to the 'message' listeners, else lets it wait.
import type { AsyncResource } from 'node:async_hooks'
import { EventEmitter } from 'node:events'
import { Backlog, type Held } from './backlog'
import type { Description } from './binding'
import { timedOut, watch } from './deadline'
import type { Driver } from './driver'
import { emitIn, emitSafely } from './emitters'
import { errorAt } from './errors'
import { type HasSoleListener, Inbox, SOLE_LISTENER } from './inbox'
import { Landings } from './landings'
import { markObserved } from './observed'
import { after, type Cancel } from './timers'
import type { Address, Deadline, Message } from './types'
import { type Waiter, Waiters } from './waiters'

/** How long nothing must be read from a full window before a wait for another tag is called a deadlock. */
const DEADLOCK_MS = 250

const PLAIN_EMIT = EventEmitter.prototype.emit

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
  readonly #inbox: Inbox
  readonly #backlog = new Backlog()
  readonly #waiters = new Waiters()
  readonly #landings: Landings
  /** Once no more messages will come: what a call for one fails with, and whether that is a proper end. */
  #end: { error: Error; isProper: boolean } | undefined
  /** How many there are. `listenerCount` would look them up by name for each message. */
  #listeners = 0
  /** The `emit` that does nothing but call listeners, so that a sole one may be called without it. */
  readonly #plainEmit = EventEmitter.captureRejections ? undefined : PLAIN_EMIT
  #isPaused = false
  #isPumping = false
  #willPump = false
  #deadlock: Cancel | undefined
  #takenFromBacklog = 0

  constructor(
    driver: Driver,
    id: number,
    { remoteAddress, receives, window }: Description,
    emitter: EventEmitter,
    context: AsyncResource,
  ) {
    this.#driver = driver
    this.#context = context
    this.#address = remoteAddress
    this.#emitter = Object.defineProperty(emitter, SOLE_LISTENER, { writable: true }) as EventEmitter & HasSoleListener
    this.#inbox = new Inbox(driver, id, window)
    this.#landings = new Landings(driver, id)
    if (!receives) {
      this.#end = {
        error: errorAt(remoteAddress, 'ERR_CAPABILITY', 'this end is send-only, or the peer is receive-only'),
        isProper: false,
      }
    }
  }

  /** The next message, if it is at hand and no earlier call wants it. */
  takeAtHand(): Message | undefined {
    const inbox = this.#inbox
    if (!inbox.isInBatch || this.#waiters.size + this.#backlog.size + this.#landings.named.size > 0) return undefined
    const data = inbox.next() as Buffer
    inbox.consume(inbox.charge)
    return { data, tag: inbox.tag }
  }

  wait(waiter: Waiter, deadline: Deadline): void {
    deadline.signal?.throwIfAborted()
    this.#inbox.interrupt()
    this.#waiters.add(waiter)
    // The engine's notice may be waiting for this thread's next turn.
    this.#inbox.isReadable ||= deadline.timeoutMs === 0 || waiter.wantsAll === true
    const held = waiter.tag === undefined ? undefined : this.#backlog.first(waiter.tag)
    if (held && this.#waiters.oldestFor(held.tag) === waiter) this.#giveHeld(held, waiter)
    else this.pump(deadline.timeoutMs === 0, true)
    if (!waiter.place?.isQueued) return
    if (deadline.timeoutMs === 0) this.withdraw(waiter, timedOut(this.#address, 'receive', 0))
    else waiter.stopWatching = watch(deadline, this.#address, 'receive', (reason) => this.withdraw(waiter, reason))
  }

  /** A call whose message has begun to land in its memory is past withdrawing. */
  withdraw(waiter: Waiter, reason: unknown): void {
    if (!waiter.place?.isQueued) return
    this.#landings.withdraw()
    if (this.#landings.isLanding(waiter)) return
    this.#waiters.remove(waiter)
    waiter.fail(reason)
    this.pumpSoon()
  }

  handleReadable(): void {
    const inbox = this.#inbox
    inbox.isReadable = true
    // Most turns bring one batch for the listeners, and need nothing of `pump`.
    if (
      this.#waiters.size + this.#backlog.size === 0 &&
      !this.#end &&
      !this.#isPumping &&
      this.#hasListeners &&
      inbox.fetch()
    ) {
      this.#isPumping = true
      this.#emitBatch()
      this.#isPumping = false
      if (inbox.isEmpty && this.#waiters.size === 0) return
    }
    this.pump()
  }

  setPaused(isPaused: boolean): void {
    this.#isPaused = isPaused
    this.#inbox.interrupt()
    if (!isPaused) this.pumpSoon()
  }

  handleListeners(): void {
    this.#inbox.interrupt()
    const listeners = this.#emitter.rawListeners('message') as HasSoleListener[typeof SOLE_LISTENER][]
    this.#listeners = listeners.length
    this.#emitter[SOLE_LISTENER] = listeners[0]
    this.pumpSoon()
  }

  /** Listeners are never called from inside the call that adds or resumes them. */
  pumpSoon(): void {
    if (this.#willPump) return
    this.#willPump = true
    this.#driver.soon(() => {
      this.#willPump = false
      this.pump()
    })
  }

  get #hasListeners(): boolean {
    return !this.#isPaused && this.iterators === 0 && this.#listeners > 0
  }

  /** Hands out what there is demand for. Inside a user's call, `isInCall` keeps listeners for later. */
  pump(isUrgent = false, isInCall = false): void {
    if (this.#isPumping) return
    this.#isPumping = true
    const inbox = this.#inbox
    const waiters = this.#waiters
    let hasYielded = false
    for (let batches = isInCall ? 1 : 0; ; ) {
      const emits = !isInCall && this.#hasListeners
      const held = this.#landings.isStale ? undefined : this.#backlog.first()
      if (held && (waiters.untagged.size > 0 || emits)) {
        this.#giveHeld(held, waiters.oldestFor(held.tag))
        continue
      }
      if (waiters.size === 0 && !emits && !this.#landings.isStale) break
      hasYielded = !inbox.isInBatch && !inbox.isEmpty && !isUrgent && batches++ > 0 && this.#driver.isOverdue()
      if (hasYielded || !inbox.fetch()) break
      if (waiters.size + this.#landings.named.size === 0) this.#emitBatch()
      else this.#route(emits)
    }
    this.#isPumping = false
    if (hasYielded || (isInCall && this.#hasListeners && this.hasUnread)) this.pumpSoon()
    else this.#settle()
    if (this.onIdle && !isInCall && !hasYielded) {
      if (!this.hasUnread || this.iterators > 0 || this.#listeners === 0) this.onDrained?.()
      this.onIdle()
    }
  }

  /** The inbox has fetched a message, and nobody but the listeners wants any. */
  #emitBatch(): void {
    this.#context.runInAsyncScope(this.#emitEach, this)
  }

  #emitEach(): void {
    const inbox = this.#inbox
    const emitter = this.#emitter
    this.isInListener = true
    do {
      const isDirect = inbox.isInBatch && this.#listeners === 1 && emitter.emit === this.#plainEmit
      if (isDirect && inbox.callEach(emitter)) continue
      const data = inbox.next()
      inbox.consume(inbox.charge)
      emitSafely(emitter, 'message', data, inbox.tag)
    } while (this.#emitsOn)
    this.isInListener = false
  }

  get #emitsOn(): boolean {
    return this.#inbox.isInBatch && this.#waiters.size === 0 && this.#hasListeners
  }

  /** Finds the inbox's next message a reader. */
  #route(emits: boolean): void {
    const data = this.#inbox.next()
    const { tag, charge, length, count } = this.#inbox
    const wasStale = this.#landings.isStale
    const owner = this.#landings.arrived(count - 1)
    const placed = data ? undefined : owner?.target?.subarray(0, length)
    const waiter = wasStale ? undefined : this.#waiters.oldestFor(tag)
    if (placed && waiter && waiter === owner) {
      this.#waiters.remove(waiter)
      this.#inbox.consume(charge)
      waiter.take(placed, tag)
      return
    }
    const message = { data: data ?? Buffer.from(placed ?? []), tag, charge }
    if (!wasStale && (waiter || emits) && this.#give(message, waiter)) return
    this.#backlog.push(message)
    if ((waiter || wasStale) && !this.#landings.isStale) this.#serveTagged()
  }

  /** For messages that went to the backlog without being shown to every waiter. */
  #serveTagged(): void {
    for (const waiter of this.#waiters.all()) {
      const held = waiter.tag === undefined ? undefined : this.#backlog.first(waiter.tag)
      if (held && this.#waiters.oldestFor(held.tag) === waiter) this.#giveHeld(held, waiter)
    }
  }

  #giveHeld(message: Held, waiter: Waiter | undefined): void {
    this.#takenFromBacklog++
    if (!this.#give(message, waiter, () => this.#backlog.remove(message))) this.#serveTagged()
  }

  /** Returns false if it does not fit the waiter's memory, and stays unread. */
  #give({ data, tag, charge }: Held, waiter: Waiter | undefined, onTaken?: () => void): boolean {
    if (waiter) this.#waiters.remove(waiter)
    if (waiter?.target && data.length > waiter.target.length) {
      this.#landings.withdraw()
      waiter.fail(
        errorAt(
          this.#address,
          'EMSGSIZE',
          `the next message has ${data.length} bytes, and the target ${waiter.target.length}`,
        ),
      )
      return false
    }
    onTaken?.()
    this.#inbox.consume(charge)
    if (!waiter) this.#emit(data, tag)
    else if (waiter.target && data.length > 0) waiter.target.set(data)
    waiter?.take(data, tag)
    return true
  }

  #emit(data: Buffer, tag: number): void {
    this.isInListener = true
    emitIn(this.#context, this.#emitter, 'message', data, tag)
    this.isInListener = false
  }

  /** Everything that waits, for a `receiveMany` that has got its first message. */
  takeRest(messages: Message[]): void {
    const inbox = this.#inbox
    for (let held = this.#backlog.first(); held; held = this.#backlog.first()) {
      this.#backlog.remove(held)
      inbox.consume(held.charge)
      messages.push({ data: held.data, tag: held.tag })
    }
    // Window is given back only at the end, or a fast sender would keep this going.
    let charge = 0
    while (this.#landings.named.size === 0 && inbox.fetch()) {
      messages.push({ data: inbox.next() as Buffer, tag: inbox.tag })
      charge += inbox.charge
    }
    inbox.consume(charge)
  }

  get willReportFailure(): boolean {
    return this.iterators + this.#waiters.size > 0 && !this.#end?.isProper
  }

  get hasUnread(): boolean {
    return this.#backlog.size > 0 || !this.#inbox.isEmpty
  }

  /** Deals with the calls that are still waiting, when there is nothing to give them. */
  #settle(): void {
    const waiters = this.#waiters
    if (this.#end && this.#inbox.isEmpty) {
      if (this.#landings.isStale) {
        this.#landings.named.clear()
        this.#landings.isStale = false
        this.#serveTagged()
        this.pump()
      }
      const { error, isProper } = this.#end
      for (const waiter of waiters.size > 0 ? waiters.all() : []) {
        waiters.remove(waiter)
        if (isProper && waiter.finish) waiter.finish()
        else waiter.fail(markObserved(error))
      }
    } else if (waiters.untagged.size > 0 && !this.#landings.isStale) {
      this.#landings.plan(waiters, this.#inbox.count)
    }
    if (this.#inbox.isPeerBlocked && !this.#deadlock && this.#isStuck()) this.#suspectDeadlock()
  }

  #isStuck(): boolean {
    return (
      this.#waiters.hasTagged &&
      this.#waiters.untagged.size + this.iterators === 0 &&
      this.#backlog.size > 0 &&
      !this.#hasListeners
    )
  }

  #suspectDeadlock(): void {
    const progress = () => this.#takenFromBacklog + this.#inbox.count
    const before = progress()
    this.#deadlock = after(
      DEADLOCK_MS,
      () => {
        this.#deadlock = undefined
        if (this.#inbox.isPeerBlocked && this.#isStuck() && progress() === before) {
          for (const waiter of this.#waiters.all()) {
            const why = `no message with tag ${waiter.tag} can come: ${this.#backlog.size} with other tags fill the window, and nothing reads them`
            this.withdraw(waiter, errorAt(this.#address, 'ERR_WOULD_DEADLOCK', why))
          }
        }
        this.#settle()
      },
      false,
    )
  }

  setPeerBlocked(isBlocked: boolean): void {
    this.#inbox.isPeerBlocked = isBlocked
    if (!isBlocked) return
    this.#inbox.giveBack()
    this.pump()
  }

  /** No message will come beyond those that have arrived. The first reason stands. */
  end(error: Error, isProper: boolean): void {
    this.#end ??= { error, isProper }
    this.#deadlock?.()
    this.#inbox.isPeerBlocked = false
  }

  /** Call this before the engine forgets the connection. */
  close(): void {
    this.#inbox.close()
    this.#landings.isClosed = true
  }
}
