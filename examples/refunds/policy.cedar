@id("small-refunds")
permit (principal == Principal::"support-agent", action == Action::"refund", resource)
when { context.amount <= 5000 };

@id("approved-refunds")
permit (principal == Principal::"support-agent", action == Action::"refund", resource)
when { context.approved };

@id("daily-cap")
forbid (principal, action in Action::"write", resource)
when { context.tenant_today.money + context.amount > 1000000 };
