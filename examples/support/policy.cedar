permit (principal == Principal::"bot", action == Action::"get_order", resource);

permit (principal == Principal::"bot", action == Action::"refund", resource)
when { context.amount <= 5000 || context.approved };
